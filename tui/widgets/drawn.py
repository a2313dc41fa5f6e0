"""A widget whose lines come from a function, for screens that keep their state in one place."""

from collections.abc import Callable

from textual.content import Content

from tpuchat.tui.widgets.lines import Lines


class Drawn(Lines):
    """Shows the lines that `draw` returns for its width. It draws them again whenever its size changes."""

    def __init__(self, draw: Callable[[int], list[Content]], id: str) -> None:
        super().__init__(id=id)
        self._draw = draw

    def lay_out(self, width: int) -> list[Content]:
        return self._draw(width)

    def on_resize(self) -> None:
        self.redraw()
