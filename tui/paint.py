"""Helpers that build styled text. Untrusted text, such as a model's output, must reach the screen through `plain`."""

from collections.abc import Iterable, Sequence

from textual.content import Content

from tpuchat.text import visible

MUTED = "$text-muted"
_LEVELS = "▁▂▃▄▅▆▇█"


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


def key_values(rows: Sequence[tuple[str, object]]) -> list[Content]:
    """Return a line for each label and value, with the values aligned."""
    width = max(len(label) for label, _ in rows) + 2
    return [plain(label.ljust(width), MUTED) + plain(str(value)) for label, value in rows]


def columns(cells: Iterable[Content | str], widths: Iterable[int]) -> Content:
    """Return one row of a table. Cells beyond the last width are left out."""
    contents = (plain(cell) if isinstance(cell, str) else cell for cell in cells)
    cut = (cell.truncate(width - 1, ellipsis=True, pad=True) for cell, width in zip(contents, widths, strict=False))
    return Content(" ").join(cut)


def bar(share: float, width: int, style: str = "$text-primary") -> Content:
    """Draw a horizontal bar that is filled to `share`, from 0 to 1."""
    filled = round(min(max(share, 0), 1) * width)
    return Content.assemble(("█" * filled, style), ("·" * (width - filled), MUTED))


def sparkline(values: Sequence[float], width: int) -> str:
    """Draw values in at most `width` cells. Each cell shows the largest of its values, so one spike stays visible."""
    cells = min(width, len(values))
    peaks = [max(values[cell * len(values) // cells : (cell + 1) * len(values) // cells]) for cell in range(cells)]
    top = max(peaks, default=0) or 1
    return "".join(_LEVELS[round(peak / top * (len(_LEVELS) - 1))] for peak in peaks)


def short_model(model: str | None) -> str:
    return (model or "").rpartition("/")[2]
