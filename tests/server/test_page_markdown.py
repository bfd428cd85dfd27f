"""The chat page's Markdown."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.server import markdown

LINK = '<a href="https://a.example/b" target="_blank" rel="noopener noreferrer">'


def html(text):
    [rendered] = markdown.render_all([text])
    return rendered.settled + rendered.rest


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<script>a</script>", "&lt;script&gt;a&lt;/script&gt;"),
        ("[a](javascript:b)", "[a](javascript:b)"),
        ("[a](data:text/html,b)", "[a](data:text/html,b)"),
        ("[a](/v1/models)", "[a](/v1/models)"),
        ('[a](https://a.example/b "c")', f"{LINK}a</a>"),
        ("![<b>](https://a.example/b)", f"{LINK}&lt;b&gt;</a>"),
        ("def a():\n    return 1  \n\tb", "def a():<br>    return 1<br>\tb"),
    ],
)
def test_a_paragraph(text, expected):
    assert html(text) == f"<p>{expected}</p>\n"


def test_a_table_is_aligned_without_a_style():
    assert '<td align="right">1</td>' in html("|a|\n|-:|\n|1|")


@given(st.lists(st.sampled_from(["a", "\n", "\n\n", "1", ". ", "- ", "```", "> ", "    ", "|a|\n", "|-|", "==", "# "])))
def test_settled_blocks_stay_as_they_are_whatever_follows(pieces):
    whole = "".join(pieces)
    for end in range(len(pieces)):
        [early] = markdown.render_all(["".join(pieces[:end])])
        assert early.settled + html(whole.split("\n", early.num_settled_lines)[-1]) == html(whole)


def test_a_text_that_costs_too_much_is_left_plain(monkeypatch):
    repeated_link = f"[a]: https://a.example/{'b' * 20_000}\n\n" + "[a] " * 100
    assert [one is None for one in markdown.render_all([repeated_link, "a"])] == [True, False]
    monkeypatch.setattr(markdown, "MAX_SECONDS", 0)
    assert markdown.render_all(["a"]) == [None]
