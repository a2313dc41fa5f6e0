"""What the screens beside the chat have in common."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, cast

from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Footer, Static

from tpuchat.errors import Failure
from tpuchat.session.session import Session
from tpuchat.tui.paint import MUTED, plain

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp


class Page(Screen[None]):
    """A title, a body, a line for what is happening or went wrong, and the keys."""

    BINDINGS = [Binding("escape", "dismiss", "Back")]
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

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield Static(plain(self.HEADING), id="heading")
        yield from self.body()
        yield Static(id="remark", classes="hidden")
        yield Footer(show_command_palette=False, compact=True)

    def retitle(self, detail: str) -> None:
        self.query_one("#heading", Static).update(plain(self.HEADING) + plain(f"  {detail}", "not bold"))

    def remark(self, text: str = "", style: str = MUTED) -> None:
        for line in self.query("#remark").results(Static):  # None, once the screen has closed.
            line.update(plain(text, style))
            line.set_class(not text, "hidden")

    def attempt(self, work: Callable[[], Awaitable[object]], group: str = "default") -> None:
        """In the background, in place of earlier work of its group, with a failure shown as a remark."""

        async def guarded() -> None:
            try:
                await work()
            except Failure as failure:
                self.remark(f"✗ {failure}", "$text-error")

        self.run_worker(guarded, group=group, exclusive=True)  # type: ignore[arg-type]
