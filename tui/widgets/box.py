"""The base class of the titled boxes that Tokens, Score and other screens are made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from textual import events
from textual.content import Content
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tpuchat.tui.paint import MUTED, fit, has_256_colours, plain
from tpuchat.tui.probability import Shade
from tpuchat.tui.widgets.lines import to_strip
from tpuchat.tui.wrapping import wrapped

BLANK = Content("")
_NARROWEST = 8
_CURSOR_ROW = Shade("", "bold on $primary 18%", "bold")


class Box(ScrollView, can_focus=False):
    """A box of rows that scrolls. A row is built only when it is painted, so a box may have any number of them.

    Subclasses implement `count_rows` and `row`, and `item_at` if their contents can be clicked.
    """

    ALLOW_SELECT = False
    DEFAULT_CSS = """
    Box {
        width: 1fr;
        height: 1fr;
        padding-left: 1;
        overflow: hidden auto;
        scrollbar-gutter: stable;
        background: $background;
        border: round $border-blurred 60%;
        border-title-color: $text-primary;
        border-title-style: bold;
        border-subtitle-color: $text-muted;
    }
    """

    @dataclass
    class Clicked(Message):
        """Says that the item with this index, such as a token or an alternative, was clicked."""

        box: "Box"
        index: int

    def __init__(self, title: str = "") -> None:
        super().__init__()
        self.border_title = plain(title)
        self.styles.scrollbar_size_horizontal = 0  # Otherwise the gutter keeps a row free for it.
        self._note = BLANK

    def count_rows(self, width: int) -> int:
        raise NotImplementedError

    def row(self, y: int, width: int) -> Content:
        raise NotImplementedError

    def item_at(self, x: int, y: int) -> int | None:
        return None

    @property
    def row_width(self) -> int:
        return max(self.size.width - self.styles.scrollbar_size_vertical, _NARROWEST)

    def style_of(self, shade: Shade) -> str:
        if self.app.no_color:  # Textual would turn each colour into a grey, and red into the faintest.
            return " ".join(word for word in shade.untinted.split() if word == MUTED or not word.startswith("$"))
        theme = self.app.current_theme
        if has_256_colours(self.app) and shade.in_256 and not theme.ansi:
            return shade.in_256[0 if theme.dark else 1]
        return shade.untinted if theme.ansi or has_256_colours(self.app) else shade.tinted

    def legend(self, shades: Sequence[Shade]) -> Content:
        """Return the label of each shade, drawn in that shade."""
        return Content.assemble(*(plain(f" {shade.label} ", "$text").stylize(self.style_of(shade)) for shade in shades))

    def highlighted(self, row: Content, width: int) -> Content:
        """Draw a row of a list as the one that the cursor is on."""
        return fit(row, width).stylize_before(self.style_of(_CURSOR_ROW))

    def show_note(self, text: str, style: str = MUTED) -> None:
        """Show a sentence, such as an error, in place of the rows. Empty text brings the rows back."""
        self._note = plain(text, style)
        self.redraw()

    def redraw(self) -> None:
        """Paint the rows again. The screen is laid out again only if their number has changed."""
        self.virtual_size = Size(self.row_width, self._height_at(self.row_width))
        self.refresh()

    def reveal(self, y: int, height: int = 1) -> None:
        """Scroll as little as will bring these rows into view."""
        self.scroll_to_region(Region(0, y, 1, height), animate=False, immediate=True, force=True, x_axis=False)

    def on_resize(self) -> None:
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if self._note or (offset := event.get_content_offset(self)) is None:
            return
        y = offset.y + self.scroll_offset.y
        if y < self.count_rows(self.row_width) and (index := self.item_at(offset.x, y)) is not None:
            self.post_message(self.Clicked(self, index))

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return self._height_at(max(width - self.styles.scrollbar_size_vertical, _NARROWEST))

    def render_line(self, y: int) -> Strip:
        y, width = y + self.scroll_offset.y, self.row_width
        line = BLANK
        if y < self._height_at(width):
            line = wrapped(self._note, width)[y] if self._note else self.row(y, width)
        return to_strip(self, line)

    def _height_at(self, width: int) -> int:
        return len(wrapped(self._note, width)) if self._note else self.count_rows(width)


def marker(is_current: bool) -> Content:
    """Return the two cells that start a row of a list, with an arrow if the cursor is on that row."""
    return plain("› " if is_current else "  ", "bold $text-primary")
