"""The Markdown renderer."""

from tests.tui.test_app import CODE
from tpuchat.tui import markdown


def test_markdown_streams_to_the_same_lines_as_when_it_is_whole():
    source = f"# Title\n\n- a\n- b\n\n  more\n\n```python\n{CODE}\n\nx = 1\n```\n\n"
    source += "| k | v |\n|---|--:|\n| a | 10 |\n\n> end\u2028"
    growing = markdown.Document(30)
    for length in range(len(source) + 1):
        lines = [line.plain for line in growing.lines(source[:length])]
        assert lines == [line.plain for line in markdown.Document(30).lines(source[:length])]
    assert {"• a", "│ def f():", "a │ 10"} <= set(lines)
