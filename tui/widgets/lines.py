"""The base class of widgets that draw many lines of text."""

from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.visual import Visual
from textual.widget import Widget


class Lines(Widget):
    """A widget that caches its content as lines, and paints only those on screen.

    One of these is far cheaper than a widget for each block of text. Subclasses implement `lay_out`.
    """

    ALLOW_SELECT = False
    DEFAULT_CSS = "Lines { height: auto; width: 1fr; }"

    _lines: list[Content] | None = None
    _lines_width = 0

    def lay_out(self, width: int) -> list[Content]:
        """Return all of the content as lines that fit `width`."""
        raise NotImplementedError

    def line_at(self, y: int) -> Content:
        lines = self.lines(self.size.width)
        return lines[y] if y < len(lines) else Content("")

    def lines(self, width: int) -> list[Content]:
        if self._lines is None or width != self._lines_width:
            self._lines, self._lines_width = self.lay_out(max(width, 8)), width
        return self._lines

    def redraw(self) -> None:
        """Lay the content out again, and repaint only the lines that changed."""
        before, self._lines = self._lines, None
        if before is None or len(after := self.lines(self._lines_width)) != len(before):
            self.refresh(layout=True)
            return
        for y, (old, new) in enumerate(zip(before, after, strict=True)):
            if old is not new and not old.is_same(new):
                self.refresh(Region(0, y, self.size.width, 1))

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self.lines(width))

    def render_line(self, y: int) -> Strip:
        line = self.line_at(y)
        # Pass the line's own length as the width, so that Textual does not wrap it again.
        strips = Visual.to_strips(self, line, max(line.cell_length, 1), 1, self.visual_style, apply_selection=False)
        return strips[0].adjust_cell_length(self.size.width, self.visual_style.rich_style)
