"""The box that shows a sequence of tokens as wrapped text, with a gap at each boundary."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from textual.content import Content

from tpuchat.tui.paint import MUTED, plain, token
from tpuchat.tui.probability import Shade
from tpuchat.tui.widgets.box import BLANK, Box

_CURSOR = "bold reverse"


class Placement(NamedTuple):
    """A token on screen, or the part of one that is on one line."""

    token: int
    x: int
    text: str


@lru_cache(maxsize=8192)
def label(text: str) -> str:
    """Return a token's text as it is drawn. A token with no width, such as an accent, is drawn on a dotted circle."""
    shown = token(text)
    return shown if cell_len(shown[:1]) else f"◌{shown}"


def wrap_tokens(texts: Sequence[str], width: int) -> list[list[Placement]]:
    """Place tokens on lines, one cell apart. A line also ends after a token that holds a newline."""
    lines: list[list[Placement]] = []
    x = width
    for index, text in enumerate(texts):
        shown = label(text)
        for part in (shown,) if cell_len(shown) <= width else chop_cells(shown, width):
            cells = cell_len(part)
            if x + cells > width:
                lines.append([])
                x = 0
            lines[-1].append(Placement(index, x, part))
            x += cells + 1
        if "\n" in text:
            x = width
    return lines


class TokenFlow(Box):
    """Shows shaded tokens as running text, with a cursor on one of them. The lines are spaced out if there is room."""

    def __init__(self, title: str = "") -> None:
        super().__init__(title)
        self.cursor = 0  # It is drawn on no token if it is out of range.
        self.may_space_lines = True
        self._texts: Sequence[str] = ()
        self._shades: Sequence[Shade] = ()
        self._lines: list[list[Placement]] = []
        self._lines_width = 0
        self._legend: Sequence[Shade] = ()

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, self._restyle_legend)

    def show(self, texts: Sequence[str], shades: Sequence[Shade]) -> None:
        self._texts, self._shades, self._lines_width = texts, shades, 0
        self.show_note("")

    def shade(self, shades: Sequence[Shade]) -> None:
        """Give the same tokens other shades, without wrapping them again."""
        self._shades = shades
        self.refresh()

    def show_legend(self, shades: Sequence[Shade]) -> None:
        """Explain the shades in the bottom edge of the box."""
        self._legend = shades
        self.border_subtitle = self.legend(shades)

    @property
    def spaced_height(self) -> int:
        """How many rows the tokens take when their lines are spaced out."""
        self._wrap(self.row_width)
        return 2 * len(self._lines) - 1

    def move_to(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self._texts) - 1))
        self.refresh()
        self._reveal_cursor()

    def reveal_token(self, index: int) -> None:
        """Scroll to a token, and to the line on each side of it if there is room."""
        if self._texts and self.size.height and index >= 0:
            margin = int(self.size.height >= 5)
            self.reveal(max(self._line_of(index) * self._spacing - margin, 0), 1 + 2 * margin)

    def token_lines_away(self, lines: int) -> int:
        """Return the token that is this many lines below the cursor, or above it if `lines` is negative."""
        if not self._texts:
            return 0
        here = self._line_of(self.cursor)
        if not 0 <= here + lines < len(self._lines):
            return 0 if lines < 0 else len(self._texts) - 1
        x = next(place.x for place in self._lines[here] if place.token == self.cursor)
        found = self._placement_at(x, here + lines).token
        return found if found != self.cursor else found + (1 if lines > 0 else -1)  # A token can fill several lines.

    def token_pages_away(self, pages: int) -> int:
        return self.token_lines_away(pages * max(self.size.height // self._spacing - 1, 1))

    def on_resize(self) -> None:
        self.call_after_refresh(self._reveal_cursor)

    def count_rows(self, width: int) -> int:
        self._wrap(width)
        return max((len(self._lines) - 1) * self._spacing + 1, 0)

    def row(self, y: int, width: int) -> Content:
        line, is_spacer = divmod(y, self._spacing)
        if is_spacer:
            return BLANK
        return Content.assemble(*(part for place in self._lines[line] for part in (self._draw(place), " ")))

    def item_at(self, x: int, y: int) -> int | None:
        return self._placement_at(x, y // self._spacing).token if self._lines else None

    @property
    def _spacing(self) -> int:
        return 2 if self.may_space_lines and 2 * len(self._lines) - 1 <= self.size.height else 1

    def _restyle_legend(self, _: object) -> None:
        if self._legend:
            self.show_legend(self._legend)

    def _wrap(self, width: int) -> None:
        if width != self._lines_width:
            self._lines, self._lines_width = wrap_tokens(self._texts, width), width

    def _draw(self, place: Placement) -> Content:
        if place.token == self.cursor:
            return plain(place.text, _CURSOR)
        spaces = len(place.text) - len(place.text.lstrip("·"))
        return plain(place.text, self.style_of(self._shades[place.token])).stylize(MUTED, 0, spaces)

    def _placement_at(self, x: int, line: int) -> Placement:
        return next(place for place in reversed(self._lines[line]) if place.x <= x)

    def _line_of(self, index: int) -> int:
        """Return the line on which a token starts."""
        self._wrap(self.row_width)
        return bisect_right(self._lines, index - 1, key=lambda line: line[-1].token)

    def _reveal_cursor(self) -> None:
        self.reveal_token(self.cursor)
