"""The widget that shows a sequence of tokens as wrapped text."""

from collections.abc import Sequence

from rich.cells import cell_len, chop_cells
from textual.content import Content
from textual.geometry import Region

from tpuchat.text import visible
from tpuchat.tui.widgets.lines import Lines


class TokenFlow(Lines):
    """Shows styled tokens as running text, with a cursor on one of them."""

    def __init__(self) -> None:
        super().__init__()
        self.cursor = 0
        self.tokens: Sequence[tuple[str, str]] = ()
        # For each token: its line, and its start and end offsets in that line.
        self._token_spans: list[tuple[int, int, int]] = []

    def on_mount(self) -> None:
        self.call_after_refresh(self._scroll_to_cursor)

    def show(self, tokens: Sequence[tuple[str, str]]) -> None:
        """Replace the tokens. Each is a pair of its text and its style."""
        self.tokens = tokens
        self.redraw()
        self.move_to(self.cursor)

    def move_to(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self.tokens) - 1))
        self.refresh()
        self.call_after_refresh(self._scroll_to_cursor)

    def lay_out(self, width: int) -> list[Content]:
        lines: list[list[tuple[str, str]]] = [[]]
        self._token_spans, cells, characters = [], 0, 0
        for text, style in self.tokens:
            # A token that is only part of a character has no text, so show a placeholder.
            shown = visible(text.replace("\n", "↵").replace("\t", "→")) or "◌"
            parts = [part for row in shown.replace("↵", "↵\n").split("\n") for part in chop_cells(row, width) if part]
            for number, part in enumerate(parts):
                if cells + cell_len(part) > width:
                    lines.append([])
                    cells = characters = 0
                if number == 0:
                    self._token_spans.append((len(lines) - 1, characters, characters + len(part)))
                lines[-1].append((part, style))
                cells, characters = cells + cell_len(part), characters + len(part)
                if part.endswith("↵"):
                    cells = width + 1  # Force the next part onto a new line.
        return [Content.assemble(*line) for line in lines]

    def line_at(self, y: int) -> Content:
        line = super().line_at(y)
        if self.cursor < len(self._token_spans) and (span := self._token_spans[self.cursor])[0] == y:
            return line.stylize("reverse", *span[1:])
        return line

    def _scroll_to_cursor(self) -> None:
        if self.cursor < len(self._token_spans) and (scroller := self.parent):
            scroller.scroll_to_region(Region(0, self._token_spans[self.cursor][0], 1, 1), animate=False)  # type: ignore[attr-defined]
