"""The base class of the views that show tokens as running text, with a cursor."""

from collections.abc import Sequence

from textual.binding import Binding
from textual.widget import Widget

from tpuchat.tui.probability import Shade
from tpuchat.tui.widgets.flow import TokenFlow

_NARROW_BELOW = 64
_TINY_BELOW, _SHORT_BELOW, _TALL_FROM = 8, 16, 30


class TokenView(Widget):
    """Shows tokens in a `main` column, and describes the one under the cursor in a column `beside` it.

    It has the class `-narrow`, `-tiny`, `-short` or `-tall` when its size calls for it, so that CSS can hide boxes.
    """

    DEFAULT_CSS = """
    TokenView {
        layout: horizontal;
        height: 1fr;
        .main { width: 5fr; }
        .beside { width: 4fr; min-width: 36; max-width: 80; }
        &.-narrow {
            layout: vertical;
            .main, .beside { width: 100%; min-width: 0; max-width: 100%; }
            &.-tiny .beside { display: none; }
        }
    }
    """
    BINDINGS = [
        Binding("pageup", "turn_page(-1)", show=False),
        Binding("pagedown", "turn_page(1)", show=False),
        Binding("home", "first", show=False),
        Binding("end", "last", show=False),
    ]

    def __init__(self, title: str) -> None:
        super().__init__()
        self.flow = TokenFlow(title)
        self._count = 0

    def cursor_moved(self, index: int) -> None:
        """Describe the token at `index`."""
        raise NotImplementedError

    def show_tokens(self, texts: Sequence[str], shades: Sequence[Shade]) -> None:
        self._count = len(texts)
        self.flow.show(texts, shades)
        self._size_flow()

    def move_to(self, index: int) -> None:
        if self._count:
            self.flow.move_to(index)
            self.cursor_moved(self.flow.cursor)

    def on_resize(self) -> None:
        self.set_class(self.size.width < _NARROW_BELOW, "-narrow")
        self.set_class(self.size.height < _TINY_BELOW, "-tiny")
        self.set_class(self.size.height < _SHORT_BELOW, "-short")
        self.set_class(self.size.height >= _TALL_FROM and self.size.width >= _NARROW_BELOW, "-tall")
        self.call_after_refresh(self._size_flow)

    def action_step(self, by: int) -> None:
        self.move_to(self.flow.cursor + by)

    def action_change_line(self, by: int) -> None:
        self.move_to(self.flow.token_lines_away(by))

    def action_turn_page(self, by: int) -> None:
        self.move_to(self.flow.token_pages_away(by))

    def action_first(self) -> None:
        self.move_to(0)

    def action_last(self) -> None:
        self.move_to(self._count - 1)

    def _size_flow(self) -> None:
        """Let the tokens fill their column. A subclass with other uses for the room may give them less."""
