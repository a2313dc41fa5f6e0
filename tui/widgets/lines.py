"""The base class of widgets that draw many lines of text."""

from textual import events
from textual.content import Content
from textual.geometry import Region, Size
from textual.selection import Selection
from textual.strip import Strip
from textual.visual import Visual
from textual.widget import Widget

from tpuchat.tui.paint import CLICK_ACTION

_LIVE_SECONDS = 0.48  # Three of the chat screen's frames.


def to_strip(widget: Widget, line: Content) -> Strip:
    """Render one line for a widget. Textual is given the line's own length, so that it does not wrap it again."""
    strips = Visual.to_strips(widget, line, max(line.cell_length, 1), 1, widget.visual_style, apply_selection=False)
    return strips[0].adjust_cell_length(widget.size.width, widget.visual_style.rich_style)


class Lines(Widget):
    """A widget that caches its content as lines, and paints only those on screen.

    One of these is far cheaper than a widget for each block of text. Subclasses implement `lay_out`. The mouse can
    select its text, and click the parts that were made with `paint.clickable`.
    """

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

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        return selection.extract("\n".join(line.plain.rstrip() for line in self.lines(self.size.width)) + "\n"), "\n"

    async def on_click(self, event: events.Click) -> None:
        if action := event.style.meta.get(CLICK_ACTION):
            event.stop()
            event.prevent_default()  # Otherwise two quick clicks would also select all of the text.
            await self.run_action(action)

    def render_line(self, y: int) -> Strip:
        line = self.line_at(y)
        if self.text_selection and (span := self.text_selection.get_span(y)):
            start, end = span
            line = line.stylize("reverse", start, None if end == -1 else end)
        strip = to_strip(self, line)
        return strip.apply_offsets(0, y) if self.ALLOW_SELECT else strip


class LiveLines(Lines):
    """Lines that show what the engine has last reported. They are laid out again twice a second while on screen."""

    ALLOW_SELECT = False

    def on_mount(self) -> None:
        self.set_interval(_LIVE_SECONDS, self._redraw_if_shown)

    def _redraw_if_shown(self) -> None:
        if self.is_attached and self.screen.is_current and all(node.display for node in self.ancestors_with_self):
            self.redraw()
