"""The base class of the screens that change what the engine loads."""

from collections.abc import Awaitable, Callable

from textual import events

from tpuchat import logs
from tpuchat.tui.screens.page import ListPage
from tpuchat.tui.widgets.picker import Picker


class _SteadyList(Picker):
    """Keeps its cursor in view when a message under it, or a smaller terminal, makes it shorter."""

    def on_resize(self) -> None:
        self.call_after_refresh(self.scroll_to_highlight)


class EditingPage(ListPage):
    """A list whose rows can be changed. Subclasses implement `redraw` and `action_edit`."""

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self.options = _SteadyList()

    def redraw(self) -> None:
        """Bring the screen in line with the session. It is called often, so it should skip what has not changed."""
        raise NotImplementedError

    def action_edit(self) -> None:
        raise NotImplementedError

    def on_mount(self) -> None:
        self.redraw()
        self.set_interval(0.2, self.redraw)

    def on_resize(self) -> None:
        self.call_after_refresh(self._redraw_if_open)

    def on_option_list_option_highlighted(self) -> None:
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        """One click selects a row, which the list does by itself, and a double click changes it."""
        is_on_cursor = event.widget is self.options and event.style.meta.get("option") == self.options.highlighted
        if is_on_cursor and event.chain == 2:
            self.action_edit()

    def change(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run `work` on the app, since a reload may outlast this screen. An error shows here while this is open."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                if not self.is_open:
                    raise
                self.say(f"✗ {logs.client_problem(error)}", "$text-error")
            self._redraw_if_open()

        self.show_status()
        self.chat_app.run_in_background(guarded)

    def say(self, text: str, style: str = "$text-success") -> None:
        """Show the outcome of a step under the body."""
        self.show_status(text, style)

    @property
    def is_open(self) -> bool:
        return self.is_attached and self in self.app.screen_stack

    def _redraw_if_open(self) -> None:
        if self.is_open:
            self.redraw()
