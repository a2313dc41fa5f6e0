"""Small pieces of display. Outside text reaches the screen only through `plain`."""

from collections.abc import Iterable, Sequence

from textual.content import Content

from tpuchat.text import visible

MUTED = "$text-muted"
_LEVELS = "▁▂▃▄▅▆▇█"


def plain(text: str, style: str = "") -> Content:
    """Never read as markup, and never acted on by the terminal."""
    text = visible(text).expandtabs(4)
    return Content.styled(text, style) if style else Content(text)


def token(text: str) -> str:
    """A token on one line, with its white space made plain to see."""
    return visible(text.replace("\n", "↵").replace("\t", "→").replace(" ", "·"))


def stack(lines: Iterable[Content | str]) -> Content:
    return Content("\n").join(plain(line) if isinstance(line, str) else line for line in lines)


def heading(text: str) -> Content:
    return plain(text, "bold $text-primary")


def key_values(rows: Sequence[tuple[str, object]]) -> list[Content]:
    width = max(len(label) for label, _ in rows) + 2
    return [plain(label.ljust(width), MUTED) + plain(str(value)) for label, value in rows]


def columns(cells: Iterable[Content | str], widths: Iterable[int]) -> Content:
    """A row of a table. Cells beyond the last width are left out."""
    contents = (plain(cell) if isinstance(cell, str) else cell for cell in cells)
    cut = (cell.truncate(width - 1, ellipsis=True, pad=True) for cell, width in zip(contents, widths, strict=False))
    return Content(" ").join(cut)


def bar(share: float, width: int, style: str = "$text-primary") -> Content:
    filled = round(min(max(share, 0), 1) * width)
    return Content.assemble(("█" * filled, style), ("·" * (width - filled), MUTED))


def sparkline(values: Sequence[float], width: int) -> str:
    """Each cell shows the largest of its values, so that a single stall stays in sight."""
    cells = min(width, len(values))
    peaks = [max(values[cell * len(values) // cells : (cell + 1) * len(values) // cells]) for cell in range(cells)]
    top = max(peaks, default=0) or 1
    return "".join(_LEVELS[round(peak / top * (len(_LEVELS) - 1))] for peak in peaks)


def short_model(model: str | None) -> str:
    return (model or "").rpartition("/")[2]
