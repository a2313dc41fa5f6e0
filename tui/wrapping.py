"""Breaks styled text into lines that fit a width.

Textual's `Content.wrap` crops some lines that hold wide characters, and `Content.fold` takes quadratic time.
"""

from collections.abc import Iterable, Iterator

from rich.cells import cell_len, chop_cells
from textual.content import Content

NARROWEST = 2  # The width of one wide character.
_MOST_CHARACTERS_PER_CELL = 4  # Accents take no cell of their own, so a line can have more characters than cells.


def wrapped(text: Content, width: int, at_spaces: bool = True) -> list[Content]:
    """Return at least one line. With `at_spaces`, words stay whole if they can, and spaces at a break are dropped."""
    edges = [edge for line in _line_ranges(text.plain, max(width, NARROWEST), at_spaces) for edge in line]
    return text.divide(edges)[1::2]


def wrap_paragraphs(paragraphs: Iterable[Content], width: int) -> list[Content]:
    return [line for paragraph in paragraphs for line in wrapped(paragraph, width)]


def _line_ranges(text: str, width: int, at_spaces: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each line."""
    start = 0
    for line in text.split("\n"):
        stop = start + len(line)
        while (end := start + _fitting_length(text, start, stop, width)) < stop:
            if at_spaces and (words := text[start : text.rfind(" ", start, end + 1) + 1].rstrip(" ")):
                end = start + len(words)
            yield start, end
            start = end
            while at_spaces and start < stop and text[start] == " ":
                start += 1
        if start < stop or not line:
            yield start, stop
        start = stop + 1


def _fitting_length(text: str, start: int, stop: int, width: int) -> int:
    """Return how many characters of `text[start:stop]` fit in `width` cells."""
    candidate = text[start : min(stop, start + width + 1)]
    if candidate.isascii():
        return min(len(candidate), width)
    candidate = text[start : min(stop, start + _MOST_CHARACTERS_PER_CELL * width)]
    fitting = next(filter(None, chop_cells(candidate, width)), candidate)
    while cell_len(fitting) > width:  # Rich's two functions disagree about some misplaced joiners.
        fitting = fitting[:-1]
    return len(fitting)
