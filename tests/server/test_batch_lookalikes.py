"""Tables in which a title, a header or a row can be taken for something else. No model is loaded."""

import json
from contextlib import closing

import pytest

from headrace import OptionError
from headrace.server.batch.input_file import BatchFile
from headrace.server.batch.options import BatchOptions

GOOD, BAD = {"prompt": "good, really"}, {"prompt": "bad"}


@pytest.fixture
def records(tmp_path):
    """Each row's prompt or problem."""

    def read(content):
        (tmp_path / "input").write_text(content)
        with closing(BatchFile(tmp_path / "input", {}, BatchOptions(column="text"))) as batch:
            return [json.loads(line.data) for line in batch.lines()]

    return read


SAVED = {
    "a title that is the column's name": 'Text\nid,text,n\n1,"good, really",5\n2,bad,1\n',
    "such a title from a spreadsheet": 'Text,,\n,,\nid,text,n\n1,"good, really",5\n2,bad,1\n',
    "spaces after quotes": '"id" , "text" \n1 , "good, really" \n2 , "bad"\n',
    "a separator after each row": 'id,text,n\n1,"good, really", 5,\n2,bad,1,\n',
    "joined, with a header in capitals": 'id,text\n1,"good, really"\nID,Text\n2,bad\n',
    "Markdown": "| id | text |\n|---|:---|\n| 1 | good, really |\n| 2 | bad |\n",
    "columns as lists": json.dumps({"id": [1, 2], "text": ["good, really", "bad"]}),
    "columns as pandas writes them": json.dumps({"id": {"4": 1, "7": 2}, "text": {"4": "good, really", "7": "bad"}}),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_rows_are_found(records, way):
    assert records(SAVED[way]) == [GOOD, BAD]


def test_a_conversation_is_one_row(records):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert records(json.dumps({"text": messages})) == [{"prompt": messages}]


def test_a_comma_without_quotes_fails_its_row_even_before_an_empty_cell(records):
    pushed, *others = records("id,text,note\n1,good, really,\n2,bad,\n3,bad,x,\n4,bad,\n")
    assert ("Line 2 has 4 cells" in pushed["problem"], others) == (True, [BAD] * 3)


def test_joined_files_need_one_order_of_columns(records):
    with pytest.raises(OptionError, match=r"Line 3 of .* another order"):
        records("id,text\n1,good\ntext,id\nbad,2\n")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("text\nbad\ntext\n", "repeats the header, so it is left out"),
        ('id\ttext\n1\t"open\n2\ta nail of 5"\n', "the first on line 2, quotes join lines"),
    ],
)
def test_a_row_that_may_be_lost_gets_a_warning(records, caplog, content, warning):
    assert len(records(content)) == 1
    assert warning in caplog.text
