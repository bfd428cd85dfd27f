"""The files that people hand to `run-batch`, saved in the ways that they save them. No model is loaded."""

import gzip
import json
import zipfile
from contextlib import closing

import pytest

from headrace import OptionError, RequestError
from headrace.server.batch.input_file import BatchFile
from headrace.server.batch.options import BatchOptions
from headrace.server.batch.table_output import spreadsheet_cell
from headrace.server.batch.tally import Tally

TABLE = 'id,text\n1,"Good, ""really"""\n2,Café; cold\n3,"Two\nlines"\n'
PROMPTS = ['Good, "really"', "Café; cold", "Two\nlines"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(PROMPTS, 1)]
SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}


@pytest.fixture
def opened(tmp_path):
    def open_batch(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return closing(BatchFile(tmp_path / name, {}, BatchOptions(**options)))

    return open_batch


@pytest.fixture
def read(opened):
    """Each row's prompt, or its error."""

    def prompts(name, content, **options):
        found = []
        with opened(name, content, **options) as batch:
            for line in batch.lines():
                try:
                    body = batch.request(line)["body"]
                    found.append(body.get("prompt") or body["messages"])
                except RequestError as error:
                    found.append(f"error: {error}")
        return found

    return prompts


SAVED_TABLES = {
    "as it is": TABLE,
    "by Excel": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "as Unicode text": 'id\ttext\r\n1\t"Good, ""really"""\r\n2\tCafé; cold\r\n3\t"Two\nlines"'.encode("utf-16"),
    "semicolons": 'id;text\n1;"Good, ""really"""\n2;"Café; cold"\n3;"Two\nlines"\n',
    "a sep line": f"sep=,\n{TABLE}",
    "a title": f"Reviews,\n,\n{TABLE}",
    "comments": f"# Exported: today, at noon\n{TABLE}",
    "spaces": 'id, Text \n1, "Good, ""really"""\n2, Café; cold \n3, "Two\nlines"\n',
    "empty rows": TABLE.replace("\n2", "\n,\n  \n2") + ",\n\n",
    "an index and an empty column": ',text,\n0,"Good, ""really""",\n1,Café; cold,\n2,"Two\nlines",\n',
    "two files joined": TABLE.replace("\n3", "\n\ufeffid,text\n3"),
    "from a chat": f"```csv\n{TABLE}```\n",
    "one column without quotes": 'text\nGood, "really"\nCafé; cold\n"Two\nlines"\n',
}


@pytest.mark.parametrize("way", SAVED_TABLES)
@pytest.mark.parametrize("name", ["a.CSV", "a.txt"])
def test_a_table_gives_the_clean_file_s_prompts(read, way, name):
    assert read(name, SAVED_TABLES[way], column="text") == PROMPTS


SAVED_JSON = {
    "strings": json.dumps(PROMPTS),
    "indented strings": json.dumps(PROMPTS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings from a chat": f"```json\n{json.dumps(PROMPTS, indent=1)}\n```",
    "under a key": json.dumps({"prompts": PROMPTS}),
    "objects": json.dumps([{"id": float("nan"), "Prompt": text} for text in PROMPTS]),
    "objects under a key": json.dumps({"count": 3, "data": [{"q": text} for text in PROMPTS]}, indent=2),
    "lines": "\n".join(json.dumps({"body": "a", "prompt": text}) for text in PROMPTS),
    "as jq prints them": "\n".join(json.dumps({"text": text}, indent=2) for text in PROMPTS),
}


@pytest.mark.parametrize("way", SAVED_JSON)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
def test_json_gives_the_clean_file_s_prompts(read, way, name):
    assert read(name, SAVED_JSON[way]) == PROMPTS


def test_json_lines_of_strings_and_a_list_on_one_long_line(read):
    assert read("a.jsonl", "\n".join(map(json.dumps, PROMPTS))) == PROMPTS
    assert read("a", json.dumps(["a" * (1 << 20)] * 65)) == ["a" * (1 << 20)] * 65


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Goodbye, moon"],
        ["[INST] Hi [/INST]", "[1] A note"],
        ["1,2,3", "4,5,6"],
        ['"Quoted"', '"Twice"'],
        ["{a} is a set", "b", "c"],
        ["[1, 2, 3]"],
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a"])
def test_prompts_that_only_resemble_another_format(read, lines, name):
    assert read(name, "\n".join(lines)) == lines


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", TABLE, None, "read as CSV, has no column 'prompt'. Its columns are 'id', 'text'. .* --column"),
        ("a", "name;review\nAda;Fine\n", None, "read as CSV, .* 'name', 'review'. .* --input-format text"),
        ("a.csv", f"Reviews,\n,\n{TABLE}", "review", "no column 'review'. Its columns are 'id', 'text'"),
        ("a.csv", "kind,content\ntext,Hello\n", "text", "columns are 'kind', 'content'.* If line 2 is the header"),
        ("a.csv", "text,text\na,b\n", "text", "2 columns named 'text'"),
        ("a.csv", "Größe,b\n1,2".encode("cp1252"), "Größe", "--input-encoding cp1252"),
        ("a.csv", "id,text\n", "text", "has no requests"),
        ("a.json", json.dumps(RECORDS), "review", "no column 'review'. Its columns are 'id', 'text'"),
        ("a.jsonl", '{"text": "a", "tags": ["b"]}', None, "Its columns are 'text', 'tags'"),
        ("a", '[\n"a",\n"b",\n]', None, r"not valid JSON .*line [34].* no comma after the last"),
        ("a", '// mine\n["a", "b"]', None, "not valid JSON .*// mine.* no comments"),
        ("a", "['a', 'b']", None, "JSON has double quotes"),
        ("a.json", "[]", None, "has no requests"),
        ("a.jsonl.gz", gzip.compress(b"a"), None, "is compressed with gzip"),
        ("a.txt", rb"{\rtf1\ansi Hello}", None, "is a document in rich text"),
    ],
)
def test_a_file_that_cannot_be_used_gets_its_cause(read, name, content, column, message):
    with pytest.raises(OptionError, match=message):
        read(name, content, column=column)


def test_a_workbook_is_named(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "book", "w") as book:
        book.writestr("xl/workbook.xml", "")
    with pytest.raises(OptionError, match=r"is a workbook .* as CSV"):
        read("a.xlsx", (tmp_path / "book").read_bytes(), column="text")


def test_a_bad_row_fails_alone(read):
    rows = [b'1,"open', b"2,fine", b"3,one, two", b"4,", b"5,caf\xe9", b'6,"last"']
    found = read("a.csv", b"\n".join([b"id,prompt", *rows]))
    assert (found[1], found[5]) == ("fine", "last")
    causes = {0: "quote on line 2", 2: "Line 4 has 3 cells", 3: "is empty", 4: "--input-encoding"}
    assert all(cause in found[index] for index, cause in causes.items()), found
    found = read("a.jsonl", '{"prompt": "a"}\n{"prompt": "b",}\n{"id": 3}\n{"prompt": {}}\n{"prompt": 12}')
    assert (found[0], found[4]) == ("a", "12")
    assert all(
        cause in one for cause, one in zip(("not valid JSON", "is empty", "must be text"), found[1:], strict=False)
    )


def test_flags_settle_what_is_ambiguous(read):
    assert read("a.csv", "red,green\na,b", input_format="text") == ["red,green", "a,b"]
    assert read("a.csv", TABLE.encode("cp1252"), column="text", input_encoding="cp1252") == PROMPTS
    assert read("a.tsv", 'prompt\tid\n"Hi" she said\t1') == ['"Hi" she said']


def test_every_column_is_kept_under_a_name_of_its_own(opened):
    with opened("a.csv", ",prompt,x,x,,\n0,a, 007 ,=1,,note\n") as batch:
        assert list(batch.cells()) == [{"column_1": "0", "prompt": "a", "x": " 007 ", "x_4": "=1", "column_6": "note"}]


def test_the_system_message_goes_before_a_prompt_or_a_conversation(read, tmp_path):
    (path := tmp_path / "system.txt").write_bytes("Be brief.\r\nBe kind.\r\n".encode("utf-16"))
    system, user = {"role": "system", "content": "Be brief.\nBe kind."}, {"role": "user", "content": "a"}
    content = "\n".join(json.dumps({"id": 1, "messages": given}) for given in ("a", [user]))
    assert read("a.jsonl", content, system_file=str(path)) == [[system, user]] * 2
    with pytest.raises(OptionError, match="--system is for prompts"):
        read("a.jsonl", '{"url": "/tokenize", "body": {}}', system="a")


@pytest.mark.parametrize(
    "given",
    [
        SCHEMA,
        {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        {"type": "function", "function": {"name": "a", "parameters": SCHEMA}},
        {"name": "a", "input_schema": SCHEMA},
    ],
)
def test_a_schema_is_found_in_what_holds_it(tmp_path, given):
    (path := tmp_path / "schema.json").write_text(f"```json\n{json.dumps(given)}\n```\n", "utf-8-sig")
    assert BatchOptions(schema=str(path)).json_schema == BatchOptions(schema=json.dumps(given)).json_schema == SCHEMA


@pytest.mark.parametrize("given", [["a b", "c"], ["a b, c"], ['["a b", "c"]'], ["a b,", "c"], ["a b", ",", "c"]])
def test_labels_as_people_type_them(given):
    assert BatchOptions(labels=given).labels == ["a b", "c"]


def test_a_comma_parts_labels_only_in_a_list_of_commas():
    assert BatchOptions(labels=["a,", "b,c"]).labels == ["a", "b", "c"]
    assert BatchOptions(labels=["yes, gladly", "no"]).labels == ["yes, gladly", "no"]


def test_a_space_goes_between_a_raw_prompt_and_its_labels(opened):
    with opened("a.json", json.dumps(["Answer:", "Answer:\n", "答案"]), labels=["a,b"]) as batch:
        assert [batch.request(line)["body"]["labels"][0] for line in batch.lines()] == [" a", "a", "a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["a,,b"]}, "not empty or blank"),
        ({"labels": ["a", "b", "a"]}, "'a' more than once"),
        ({"labels": ["a"]}, "at least two"),
        ({"labels": ["a,b"], "schema": "{}"}, "Give one of them"),
        ({"schema": '{"city": "Oslo", "type": "town"}'}, "not a JSON schema"),
        ({"schema": '{"type": "object",}'}, "--schema is not valid JSON"),
        ({"schema": "missing.json"}, "Cannot read missing.json"),
        ({"input_encoding": "hex"}, "the name of an encoding"),
    ],
)
def test_bad_flags(options, message):
    with pytest.raises(OptionError, match=message):
        BatchOptions(**options)


def test_text_stays_text_in_a_spreadsheet():
    for formula in ("=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\0=1", "\uff1d1", "- a list"):
        assert spreadsheet_cell(formula) == "'" + formula.replace("\0", "")
    for plain in ("-5", "-1.234,5", "-1e-7", "a=b", -0.5):
        assert spreadsheet_cell(plain) == plain


@pytest.mark.parametrize(
    "body",
    [
        {
            "choices": [{"finish_reason": "length"}],
            "usage": {"prompt_tokens": 20, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 16}},
        },
        {
            "status": "incomplete",
            "usage": {"input_tokens": 20, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 16}},
        },
        {"stop_reason": "max_tokens", "usage": {"input_tokens": 4, "cache_read_input_tokens": 16, "output_tokens": 3}},
        [{"stop_type": "limit", "tokens_evaluated": 20, "tokens_cached": 16, "tokens_predicted": 3}],
    ],
)
def test_each_api_s_tokens_are_counted(body):
    tally = Tally()
    tally.add(7, {"response": {"body": body}, "error": None})
    assert tally == Tally(num_results=1, num_prompt_tokens=20, num_cached_tokens=16, num_output_tokens=3, cut=[7])
