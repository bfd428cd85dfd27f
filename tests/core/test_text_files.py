"""Text reads alike however it was saved."""

import pytest

from headrace.core.text_files import open_text, read_text, text_lines

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_whole_and_by_lines(tmp_path, encoding, mark, ending):
    path = tmp_path / "text"
    path.write_bytes(f"{mark}a é{ending} {ending}\u2028語😀{ending}".encode(encoding))
    assert read_text(path, ValueError) == "a é\n \n\u2028語😀\n"
    with path.open("rb") as file:
        assert list(text_lines(open_text(file))) == [(1, "a é"), (3, "\u2028語😀")]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_joined_files_lose_each_mark(tmp_path, encoding):
    path = tmp_path / "text"
    path.write_bytes("\ufeffa\n\ufeff\n\ufeffb".encode(encoding))
    with path.open("rb") as file:
        assert list(text_lines(open_text(file))) == [(1, "a"), (3, "b")]
