"""The base classes of the screens that open over the chat."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, cast

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Footer, Static, TabbedContent, TabPane

from tpuchat import logs
from tpuchat.session.session import Session
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.screens.overlay import Overlay
from tpuchat.tui.widgets.picker import LIST_BINDINGS, Picker
from tpuchat.tui.widgets.status import StatusLine
from tpuchat.tui.widgets.tabs import TabStrip

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp


class Page(Overlay[None]):
    """A screen with the tab strip, a body, a footer of keys and the status line. Subclasses implement `body`."""

    BINDINGS = [Binding("escape", "dismiss", "Back")]
    DEFAULT_CLASSES = "page"
    HEADING = ""

    def __init__(self, argument: str = "") -> None:
        """`argument` is what followed the slash command."""
        super().__init__()
        self.argument = argument

    @property
    def chat_app(self) -> "ChatApp":
        return cast("ChatApp", self.app)

    @property
    def session(self) -> Session:
        return self.chat_app.session

    @property
    def tab(self) -> str:
        """This screen's name in the tab strip."""
        return self.HEADING.lower()

    def argument_for(self, page: str) -> str:
        """Return what another screen should show when its key is pressed on this one."""
        return ""

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield TabStrip(self.tab)
        yield Static(id="heading", classes="hidden")
        yield from self.body()
        yield Static(id="page-status", classes="hidden")
        yield Footer(show_command_palette=False, compact=True)
        yield StatusLine(self.session)

    def return_to_chat(self) -> None:
        """Close this screen, scroll the chat to its end, and focus the prompt."""
        self.dismiss()
        self.chat_app.chat.back_to_prompt()

    def set_heading_detail(self, detail: str) -> None:
        """Say what the screen is about, in a line above its body."""
        for line in self.query("#heading").results(Static):
            line.update(plain(detail))
            line.remove_class("hidden")

    def show_status(self, text: str = "", style: str = MUTED) -> None:
        """Show progress or an error under the body. Empty text hides the line."""
        for line in self.query("#page-status").results(Static):  # The query is empty once the screen has closed.
            line.update(plain(text, style))
            line.set_class(not text, "hidden")

    async def wait_for_the_model(self) -> None:
        """Return once the engine has loaded the model. Raise Failure if it cannot."""
        self.show_status("Waiting for the model to load…")
        await self.session.client.wait_until_loaded()

    def run_in_background(self, work: Callable[[], Awaitable[object]], group: str = "default") -> None:
        """Run `work` in a worker, cancelling earlier work in the same group. An error shows as the status."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                self.show_status(f"✗ {logs.client_problem(error)}", "$text-error")

        self.run_worker(guarded, group=group, exclusive=True)  # type: ignore[arg-type]


class ListPage(Page):
    """A page built around one list, `options`, which the arrow keys move through wherever the focus is."""

    BINDINGS = [*LIST_BINDINGS]

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self.options = Picker()

    async def action_move_in_list(self, action: str) -> None:
        await self.options.run_action(action)


class TabbedPage(Page):
    """A page with tabs. The Tab key switches to the next one and moves the focus into it."""

    AUTO_FOCUS = ""
    BINDINGS = [
        Binding("tab", "switch_tab(1)", "Next tab", priority=True),
        Binding("shift+tab", "switch_tab(-1)", show=False, priority=True),
    ]

    def action_switch_tab(self, by: int) -> None:
        tabs, names = self.query_one(TabbedContent), [pane.id or "" for pane in self.query(TabPane)]
        if tabs.active not in names:  # The key came before the first tab was activated.
            return
        self.set_focus(None)
        tabs.active = names[(names.index(tabs.active) + by) % len(names)]

    def on_tabbed_content_tab_activated(self, event: TabbedContent.TabActivated) -> None:
        self.set_focus(next((widget for widget in event.pane.query("*") if widget.can_focus), None))
