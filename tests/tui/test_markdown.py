"""The Markdown renderer shows every word, within the width, for an amount of work that is linear in the text."""

import gc
import re
import sys
import tracemalloc
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len

from tpuchat.text import visible
from tpuchat.tui import markdown
from tpuchat.tui.markdown import code, pieces

REPLY = """\
# Title

Some **bold** text
on two lines.

1. First
   - inner
   - more

   After the inner list.
2. Second:

   ```python
   def f():

       return 1
   x = 2
   y = 3
   z = 4
   ```
3. Third

> A quote
>
> - with a list
> - in it
>
> and more.

| k | v |
|---|--:|
| a | 10 |
| b | 2 |
| c | 3 |
| d | 4 |

    indented code

---
The end.
"""
DRAWN = """\
Title

Some bold text
on two lines.

1. First
   • inner
   • more

   After the inner list.
2. Second:

   ╭─ python
   │ def f():
   │
   │     return 1
   │ x = 2
   │ y = 3
   │ z = 4
   ╰─
3. Third

▎ A quote
▎
▎ • with a list
▎ • in it
▎
▎ and more.

k │  v
──┼───
a │ 10
b │  2
c │  3
d │  4

╭─
│ indented code
╰─

──────────────────────────────

The end."""


def drawn(source, width=80):
    lines = markdown.Document(width).lines(source)
    assert all(cell_len(line.plain) <= width for line in lines)
    return "\n".join(line.plain.rstrip() for line in lines)


def with_styles(lines):
    return [(line.plain, line.spans) for line in lines]


@contextmanager
def pieces_of(characters, lines):
    """Make pieces so small that a short text is cut in many places."""
    with patch.multiple(pieces, MOST_CHARACTERS=characters, MOST_LINES=lines):
        yield


def calls_made_by(work):
    """Count the calls of Python and C functions, which unlike a time is the same on every run."""
    counter = count()
    sys.setprofile(lambda *_: next(counter))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("lines_in_a_piece", [3, 4, 5, 6, 7, 80])
def test_a_reply_looks_the_same_wherever_it_is_cut(lines_in_a_piece):
    with pieces_of(4000, lines_in_a_piece):
        assert drawn(REPLY, 30) == DRAWN
        assert markdown.code_blocks(REPLY) == ["def f():\n\n    return 1\nx = 2\ny = 3\nz = 4\n", "indented code\n"]


@pytest.mark.parametrize("opening", ["", "> 1. ", "# ", "```\n", "- ```\n  ", "    "])
def test_a_long_line_looks_the_same_wherever_it_is_cut(opening):
    source = opening + " ".join(f"word{number}" for number in range(200)) + "\n\nThe end."
    whole = drawn(source, 30), markdown.code_blocks(source), markdown.PlainText(30).lines(source)
    with pieces_of(100, 80):
        assert (drawn(source, 30), markdown.code_blocks(source), markdown.PlainText(30).lines(source)) == whole


def test_markdown_streams_to_the_same_lines_as_when_it_is_whole():
    growing = markdown.Document(30)
    for length in [*range(0, len(REPLY), 2), 20]:
        assert with_styles(growing.lines(REPLY[:length])) == with_styles(markdown.Document(30).lines(REPLY[:length]))


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("| Type | Meaning |\n|---|---|\n| `int | None` | A number |", "int | None │ A number"),
        ("| a | b |\n|---|---|\n| one | two | three | four |", "one │ two | three | four"),
        ("| a | b |\n|---|---|\n| x \\| y | z |", "x | y │ z"),
        ('```python title="a.py" {1,3}\nx\n```', '╭─ python title="a.py" {1,3}'),
        ('[text](https://a.org/é "A title")', 'text (https://a.org/é "A title")'),
        ('![A cat](https://a.org/c.png "Tom")', 'A cat (https://a.org/c.png "Tom")'),
        ("<https://a.org>", "https://a.org"),
        ("a[i](x) and List<int> <!-- note -->", "a[i](x) and List<int> <!-- note -->"),
        ("[1]: https://a.org", "[1]: https://a.org"),
        (r"\(a\) \[b \\ c\] \*", r"\(a\) \[b \\ c\] *"),
        ("7.\n8. eight", "7."),
        ("&#x202e;\x1b[31m", "<U+202E>␛[31m"),
    ],
)
def test_what_markdown_would_hide_is_shown(source, shown):
    assert shown in drawn(source).split("\n")


@pytest.mark.parametrize("width", [8, 30, 80])
@pytest.mark.parametrize("depth", [10, 60])
def test_deep_nesting_hides_nothing(depth, width):
    items = "".join(f"{'  ' * level}- L{level}\n" for level in range(depth))
    words = drawn(f"{items}\n{'>' * depth} quoted\n\n## After\n\n42", width).split()
    assert {*(f"L{level}" for level in range(depth)), "quoted", "After", "42"} <= set(words)


def test_a_table_that_is_too_wide_becomes_records():
    source = "| Model | Chips | Memory | Speed |\n|-|-|-|-|\n| Qwen3-8B | 4 | 16 GiB | 90 tok/s |"
    assert drawn(source, 20).split("\n")[-4:] == ["Model: Qwen3-8B", "Chips: 4", "Memory: 16 GiB", "Speed: 90 tok/s"]


def test_no_text_passes_for_the_top_of_a_code_block():
    lines = markdown.Document(12).lines('[a](https://a.org "x ╭─╭─╭─╭─╭─")\n\n``` one ╭─╭─╭─╭─\n╭─\n```')
    assert sum(map(markdown.starts_code_block, lines)) == 1


# In these, each @ becomes a word of its own, made of letters that appear nowhere else.
OPENINGS = ["", "", "", "- ", "  ", "    ", "\t", "> ", "1. ", "-     ", "# ", "> " * 25, "- " * 25, "```", "~~~ ", "|"]
FRAGMENTS = [
    *["@", "@", "@ ", " @", "*", "**", "_", "~~", "`", "|", " | ", "\\", "[", "]", "<", ">", "&", "!", "  ", "\t", "."],
    *["[@](https://@ '@')", "![@](http://@)", "<https://@>", "<@>", "[@]: @", "`@|@`", "&amp;", "&#10;", "[/bold]"],
    *["漢字", "👩\u200d👩\u200d👧", "❤\ufe0f", "e\u0301", "\u200d", "\ufe0f", "\xa0", "\u3000"],
    *["\u2028", "\x1b[31m", "\0", "\r", "\ud800"],
]
WHOLE_LINES = ["", "", "```", "```python", "---", "===", "-", ">", "|-|-|", "@|@\n-|-:", "|@|@|@|@|\n|-|-|-|-|"]
LETTERS = "абвгдежзиклмнопрстуфхцчшщэюя"
LINES = st.builds(
    lambda openings, rest: "".join(openings) + rest,
    st.lists(st.sampled_from(OPENINGS), max_size=3),
    st.sampled_from(WHOLE_LINES) | st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
)
PIECE_SIZES = st.sampled_from([(4000, 80), (4000, 3), (60, 5), (16, 2)])


@st.composite
def sources(draw):
    """Markdown of every kind, most of it malformed. Its words are numbered in the order in which they appear."""
    numbers = count()

    def word(_):
        high, low = divmod(next(numbers), len(LETTERS))
        return f"Ж{LETTERS[high % len(LETTERS)]}{LETTERS[low]}"

    return re.sub("@", word, "\n".join(draw(st.lists(LINES, min_size=4, max_size=16))))


def letters_of(text):
    return "".join(re.findall(f"[Ж{LETTERS}]", text))


@example("```Жаа|\n\n---", 20, (4000, 2))
@given(sources(), st.integers(4, 60), PIECE_SIZES)
def test_every_word_is_shown_within_the_width(source, width, piece_size):
    with pieces_of(*piece_size):
        shown = drawn(source, width)
        tops = sum(map(markdown.starts_code_block, markdown.Document(width).lines(source)))
        assert tops == len(markdown.code_blocks(source))
    if "-|-" in source:  # The cells of a table wrap side by side, and records repeat the header.
        assert all(shown.count(letter) >= source.count(letter) for letter in f"Ж{LETTERS}")
    else:
        assert letters_of(shown) == letters_of(source)


@settings(max_examples=40)
@given(sources(), st.integers(4, 60), PIECE_SIZES, st.integers(5, 40))
def test_streaming_ends_in_the_same_lines_as_drawing_at_once(source, width, piece_size, step):
    with pieces_of(*piece_size):
        for kind in (markdown.Document, markdown.PlainText):
            growing = kind(width)
            for length in range(0, len(source), step):
                growing.lines(source[:length])
            assert with_styles(growing.lines(source)) == with_styles(kind(width).lines(source))


@settings(max_examples=40)
@given(sources(), st.integers(2, 60), PIECE_SIZES)
def test_plain_text_loses_nothing_but_spaces(text, width, piece_size):
    with pieces_of(*piece_size):
        lines = [line.plain for line in markdown.PlainText(width).lines(text)]
    assert max(map(cell_len, lines)) <= width
    assert re.sub("[ \t\n]", "", visible(text.replace("\r", ""))) == "".join(lines).replace(" ", "")


@example("1. \n\n    ```\n```")
@given(sources())
def test_code_blocks_are_those_of_commonmark(source):
    source = source.replace("> " * 25, "> ").replace("- " * 25, "- ")
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 100}).enable("table").disable("reference")
    expected = [token.content for token in parser.parse(source) if token.type in ("fence", "code_block")]
    assert markdown.code_blocks(source) == expected


LONG_TEXTS = {
    "paragraph": ("", "some *more* words "),
    "one word": ("", "x"),
    "line of code": ("```json\n", '{"a":1},'),
    "code in a list": ("1. Run:\n   ```\n", "   x = 1\n"),
    "list": ("", "- an item\n"),
    "quote": ("", "> a line\n"),
    "table": ("|a|b|\n|-|-|\n", "| one | two |\n"),
    "blank lines": ("a", "\n"),
    "reasoning": ("", "let me think "),
}


def stream(name, length, step=50):
    opening, unit = LONG_TEXTS[name]
    source = opening + unit * (length // len(unit))
    draw = (lambda text: markdown.plain_lines(text, 60)) if name == "reasoning" else markdown.Document(60).lines
    for end in range(step, len(source) + 1, step):
        draw(source[:end])
    return draw


@pytest.mark.parametrize("name", LONG_TEXTS)
def test_streaming_ten_times_the_text_takes_about_ten_times_the_work(name):
    with pieces_of(200, 10):
        stream(name, 600)  # This fills the caches and imports the parser.
        short, long = (calls_made_by(lambda length=length: stream(name, length)) for length in (600, 6000))
    assert long < 13 * short


def test_an_update_does_not_read_the_finished_blocks_again():
    def calls_for_one_more_word(paragraphs):
        source, document = "A paragraph.\n\n" * paragraphs + "And", markdown.Document(60)
        document.lines(source)
        return calls_made_by(lambda: document.lines(f"{source} more"))

    assert calls_for_one_more_word(30) < 1.2 * calls_for_one_more_word(3)


@pytest.mark.parametrize("name", ["paragraph", "line of code", "reasoning"])
def test_streaming_keeps_no_earlier_versions_of_the_text(name):
    def bytes_kept(step):
        stream(name, step)
        tracemalloc.start()
        try:
            _document = stream(name, 5000, step)
            gc.collect(1)
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    with pieces_of(500, 80):
        assert bytes_kept(step=50) < 200_000  # The lines take a third of this. Their 100 versions would take 3 MB.


@pytest.mark.parametrize("unit", ["*", "_", "*a **b ", "[", "![", "[a](", "`", "~~", "<", ">", "- ", "> ```\na\n", "|"])
def test_pathological_text_takes_little_work_for_each_character(unit):
    run = unit * (1000 // len(unit))
    source = f"{run}middle{run[::-1]}\n\nThe end."
    shown = []
    assert calls_made_by(lambda: shown.append(drawn(source))) < 1000 * len(source)
    assert "middle" in shown[0].replace("\n", "")
    assert "The end." in shown[0]


def is_coloured(source):
    return any("$text-accent" in span.style for line in markdown.Document(80).lines(source) for span in line.spans)


@pytest.mark.parametrize("lexer", [lambda: re.match("(a+)+b", "a" * 100), lambda: 1 / 0], ids=["endless", "broken"])
def test_code_stays_plain_if_its_lexer_never_ends_or_fails(monkeypatch, lexer):
    source = "```python\nreturn 1\n```\n" * 3
    assert is_coloured(source)
    tries = []
    monkeypatch.setattr(code, "_CPU_SECONDS", 0.01)
    monkeypatch.setattr("textual.highlight.highlight", lambda text, language: text and (tries.append(text), lexer()))
    assert drawn(source).count("│ return 1") == 3
    assert len(tries) == 1


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("2*3*4 and a**2 + b**2", "2*3*4 and a**2 + b**2"),
        ("__init__.py", "__init__.py"),
        ("**Bold**er, 很**好**", "Bolder, 很好"),
    ],
)
def test_arithmetic_and_dunder_names_keep_their_marks(source, shown):
    assert [line.plain for line in markdown.Document(80).lines(source)] == [shown]
