"""`run-batch` from a table to a table, and what it logs."""

import csv
import json
import re
import subprocess
from pathlib import Path

import pytest
from support.commands import command_line, headrace
from support.scoring import complete


@pytest.fixture(autouse=True)
def flags(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "run-batch", tiny("qwen2"), "--num-threads", 1


def read_csv(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_csv_file_keeps_its_columns_and_a_log_has_the_progress(flags, qwen):
    shared = "The same long beginning. " * 8
    Path("in.csv").write_text(f"id;Text;output\n-1;{shared}a;=A1\n2;;x\n3;{shared}é;y\n", "utf-8-sig")
    arguments = "-i", "in.csv", "-o", "out.csv", "--column", "text", "--temperature", 0, "--max-tokens", 3
    with Path("log").open("wb") as log:
        subprocess.run(command_line(*flags, *arguments), stdout=log, stderr=log, check=True, timeout=120)
    first, failed, last = read_csv("out.csv")
    expected = complete(qwen, f"{shared}é", max_tokens=3).text
    assert last == {
        "id": "3",
        "Text": f"{shared}é",
        "output": "y",
        "model_output": expected,
        "finish_reason": "length",
        "error": "",
    }
    assert (first["id"], first["output"]) == ("-1", "'=A1")
    assert (failed["id"], failed["model_output"], failed["error"][:26]) == ("2", "", "Row 2: The prompt is empty")
    log = Path("log").read_text()
    assert "Running: 0 of 3 rows." in log
    assert re.search(r"Running: 3 of 3 rows \(1 failed\), [\d.]+ rows/s, 0:00:00 left", log)
    num_tokens = sum(len(qwen.get_tokenizer().encode(shared + end)) for end in "aé")
    assert re.search(rf"{num_tokens} prompt tokens, of which \d+ \(\d+%\) were cache hits, and 6 output tokens", log)
    assert "1 failed: row 2. Row 2: The prompt is empty" in log
    assert "2 were cut by the limit on tokens or by the context: rows 1, 3." in log


def test_a_json_list_of_strings_runs(flags, qwen):
    Path("in").write_text(json.dumps(["a", "b\nc"], indent=2))
    status, output, _ = headrace(*flags, "-i", "in", "-o", "-", "--temperature", 0, "--max-tokens", 4)
    texts = [json.loads(row)["response"]["body"]["choices"][0]["text"] for row in output.split("\n")[:-1]]
    assert (status, texts) == (0, [complete(qwen, prompt, max_tokens=4).text for prompt in ("a", "b\nc")])


def test_a_schema_gives_objects_in_json_and_columns_in_csv(flags):
    properties = {"kind": {"enum": ["=cat", "=dog"]}, "legs": {"const": 4}}
    Path("schema.json").write_text(json.dumps({"properties": properties, "required": list(properties)}))
    Path("in.jsonl").write_text('{"id": 12345678901234567890123, "q": "a", "tags": ["x"]}\n')
    arguments = *flags, "-i", "in.jsonl", "--column", "q", "--system", "Be brief.", "--schema", "schema.json", "--n", 2
    for name in ("out.json", "out.csv"):
        assert headrace(*arguments, "--seed", 1, "-o", name)[0] == 0
    records, rows = json.loads(Path("out.json").read_text()), read_csv("out.csv")
    assert len(records) == 2
    for record, row in zip(records, rows, strict=True):
        kind = record["output"]["kind"]
        assert record == {
            "id": 12345678901234567890123,
            "q": "a",
            "tags": ["x"],
            "output": {"kind": kind, "legs": 4},
            "finish_reason": "stop",
            "error": None,
        }
        assert (row["tags"], row["output.kind"], row["output.legs"]) == ('["x"]', f"'{kind}", "4")


def test_an_embedder_embeds_the_column(flags):
    Path("in.csv").write_text("id,prompt\n1,a\n")
    status, output, _ = headrace(*flags, "--runner", "pooling", "-i", "in.csv", "-o", "-")
    row = json.loads(output)
    assert (status, row["id"], sum(value**2 for value in row["output"])) == (0, "1", pytest.approx(1, abs=1e-5))


def test_a_workbook_is_not_overwritten_with_text(flags):
    Path("in.txt").write_text("a")
    Path("book.XLSX").write_bytes(b"PK")
    status, _, errors = headrace(*flags, "-i", "in.txt", "-o", "book.XLSX")
    assert (status != 0, "End --output-file in .csv" in errors, Path("book.XLSX").read_bytes()) == (True, True, b"PK")
