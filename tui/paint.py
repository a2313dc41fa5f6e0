"""Helpers that build styled text. Untrusted text, such as a model's output, must reach the screen through `plain`."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from textual.app import App
from textual.content import Content
from textual.style import Style

from tpuchat.text import visible

MUTED = "$text-muted"
CLICK_ACTION = "click_action"  # The key under which a style carries the action of a `clickable` text.
LEVELS = "▁▂▃▄▅▆▇█"
_EIGHTHS = ("", *"▏▎▍▌▋▊▉")
_CHIP_COLOURS = 8


def plain(text: str, style: str = "") -> Content:
    """Return text that is safe to display: it is not parsed as markup, and its control characters are made visible."""
    text = visible(text).expandtabs(4)
    return Content.styled(text, style) if style else Content(text)


def token(text: str) -> str:
    """Return a token's text on one line, with its white space shown as symbols."""
    return visible(text.replace("\n", "↵").replace("\t", "→").replace(" ", "·"))


def stack(lines: Iterable[Content | str]) -> Content:
    """Join lines with newlines."""
    return Content("\n").join(plain(line) if isinstance(line, str) else line for line in lines)


def heading(text: str) -> Content:
    return plain(text, "bold $text-primary")


def section(title: str, summary: str, width: int) -> Content:
    """Return a heading with a rule across the width, and a summary at its right end."""
    right = plain(f" {summary}" if summary else "").truncate(max(width - len(title), 1), ellipsis=True)
    return heading(title) + plain(f" {'─' * width}"[: max(width - len(title) - right.cell_length, 0)], MUTED) + right


def clickable(content: Content, action: str) -> Content:
    """Make a click on this text run an action of the Lines widget that shows it. Never put outside text in `action`."""
    return content.stylize(Style.from_meta({CLICK_ACTION: action}))


def has_256_colours(app: App[Any]) -> bool:
    """Return whether the terminal is one that would round a faint tint to grey, as is usual in tmux and over SSH."""
    return app.console.color_system == "256"


def chip_colour(rank: int) -> str:
    """Return the colour that stands for a rank's chip on every screen."""
    return f"$chip-{rank % _CHIP_COLOURS}"


def fit(content: Content, width: int) -> Content:
    """Cut or pad text to exactly `width` cells."""
    return content.truncate(max(width, 1), ellipsis=True, pad=True)


def spread(left: Content, right: Content, width: int) -> Content:
    """Put two texts at the ends of one line. If they do not fit, the left one is cut."""
    return fit(left, width - right.cell_length - 1) + plain(" ") + right if right else fit(left, width)


def spaced(*blocks: Sequence[Content]) -> list[Content]:
    """Put blocks of lines one under another, with a blank line between those that are not empty."""
    return [line for lines in blocks if lines for line in (Content(""), *lines)][1:]


def side_by_side(blocks: Sequence[tuple[Sequence[Content], int]], gap: int = 0) -> list[Content]:
    """Put blocks beside each other. Each is its lines and its width."""
    rows = zip_longest(*(lines for lines, _ in blocks), fillvalue=Content(""))
    cells = ([fit(line, width) for line, (_, width) in zip(row, blocks, strict=True)] for row in rows)
    return [Content.assemble(first, *(cell.pad_left(gap) for cell in rest)) for first, *rest in cells]


def key_values(rows: Sequence[tuple[str, object]], label_width: int = 0) -> list[Content]:
    """Return a line for each label and value, with the values aligned."""
    width = label_width or max(len(label) for label, _ in rows) + 2
    values = (value if isinstance(value, Content) else plain(str(value)) for _, value in rows)
    return [plain(label.ljust(width), MUTED) + value for (label, _), value in zip(rows, values, strict=True)]


def columns(cells: Iterable[Content | str], widths: Iterable[int]) -> Content:
    """Return one row of a table. Cells beyond the last width are left out."""
    contents = (plain(cell) if isinstance(cell, str) else cell for cell in cells)
    cut = (fit(cell, width - 1) for cell, width in zip(contents, widths, strict=False))
    return Content(" ").join(cut)


def bar(share: float, width: int, style: str = "$text-primary") -> Content:
    """Draw a horizontal bar that is filled to `share`, from 0 to 1."""
    cells, eighths = divmod(round(min(max(share, 0), 1) * max(width, 0) * 8), 8)
    filled = "█" * cells + _EIGHTHS[eighths]
    return Content.assemble((filled, style), ("·" * (width - len(filled)), MUTED))


def stacked_bar(parts: Iterable[tuple[float, str, str]], total: float, width: int) -> Content:
    """Draw parts end to end as shares of `total`. Each is its size, the character that fills it, and a style.

    The ends of the parts are rounded, and not their lengths, so the whole is true to within half a cell. A part that
    is too small for a cell gets none.
    """
    runs, size_so_far, cells_so_far = [], 0.0, 0
    for size, character, style in parts:
        size_so_far += size
        end = min(round(size_so_far / total * width), width) if total else 0
        runs.append((character * (end - cells_so_far), style))
        cells_so_far = end
    return Content.assemble(*runs, ("·" * (width - cells_so_far), MUTED))


def sparkline(values: Sequence[float], width: int) -> str:
    """Draw values in at most `width` cells. Each cell shows the largest of its values, so one spike stays visible."""
    cells = min(width, len(values))
    peaks = [max(values[cell * len(values) // cells : (cell + 1) * len(values) // cells]) for cell in range(cells)]
    top = max(peaks, default=0) or 1
    return "".join(LEVELS[round(peak / top * (len(LEVELS) - 1))] for peak in peaks)
