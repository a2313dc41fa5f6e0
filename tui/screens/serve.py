"""The Serve screen, which says how to reach the endpoint and shows its requests as they come."""

import time

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets import Static

from tpuchat.serve.endpoint import Endpoint
from tpuchat.serve.traffic import RequestRecord
from tpuchat.tui.paint import MUTED, key_values, plain, stack
from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.table import TableBox, row_bindings

_REDRAW_SECONDS = 0.5
_HEADINGS = ("Time", "State", "In", "Out", "tok/s", "Took", "Prompt")
_LONGEST_PREVIEW = 120
_STATE_STYLES = {
    "waiting": MUTED,
    "running": "bold $text-primary",
    "done": "$text-success",
    "cancelled": "$text-warning",
    "refused": "$text-error",
    "failed": "$text-error",
}


class ServeScreen(Page):
    """Shows the endpoint's address and requests. Closing it leaves the endpoint running."""

    HEADING = "Serve"
    BINDINGS = [
        *row_bindings("Request"),
        Binding("c", "copy", "Copy the key"),
        Binding("q", "stop", "Stop serving"),
    ]

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._table = TableBox("Requests", text_columns=(0, 1, 6))
        self._records: list[RequestRecord] = []
        self._picked: RequestRecord | None = None  # With none, the cursor stays on the newest request.

    @property
    def _endpoint(self) -> Endpoint:
        assert self.chat_app.endpoint
        return self.chat_app.endpoint

    def body(self) -> ComposeResult:
        listener, key = self._endpoint.listener, self._endpoint.key
        rows = [
            ("Base URL", listener.base_url),
            ("Key", key.shell_word),
            ("Tunnel", listener.ssh_command),
        ]
        warning = [plain(listener.warning, "$text-warning")] if listener.warning else []
        yield Static(stack([*key_values(rows), *warning]), classes="detail")
        yield self._table

    def on_mount(self) -> None:
        self._redraw()
        self.set_interval(_REDRAW_SECONDS, self._redraw)

    def action_step(self, by: int) -> None:
        self._pick((self._table.picked or 0) + by)

    def on_box_clicked(self, event: Box.Clicked) -> None:
        self._pick(event.index)

    def action_copy(self) -> None:
        self.chat_app.copy(self._endpoint.key.secret)

    def action_stop(self) -> None:
        self.dismiss()
        self.chat_app.action_command("serve", "off")

    def _pick(self, index: int) -> None:
        self._table.pick(index)
        self._picked = self._records[self._table.picked] if self._table.picked else None
        self._redraw()

    def _redraw(self) -> None:
        if not self.chat_app.endpoint:
            return
        traffic = self._endpoint.traffic
        self._records = sorted([*traffic.ended, *traffic.open], key=lambda record: -record.received_at)
        ended = f"{traffic.answered:,} answered, {traffic.not_answered:,} not answered"
        self.set_heading_detail(f"OpenAI-compatible endpoint: {ended}, {len(traffic.open)} under way")
        if not self._records:
            self._table.show_note("No request has come yet. Esc goes back to the chat, and the endpoint keeps running.")
            return
        self._table.show([_HEADINGS, *map(_row, self._records)])
        index = self._records.index(self._picked) if self._picked in self._records else 0
        self._table.pick(index, reveal=index != self._table.picked)
        self.show_status(f"{self._records[index].path}  {self._records[index].remark}")


def _row(record: RequestRecord) -> list[Content | str]:
    return [
        time.strftime("%H:%M:%S", time.localtime(record.received_at)),
        plain(record.state, _STATE_STYLES[record.state]),
        f"{record.prompt_tokens:,}" if record.prompt_tokens else "",
        f"{record.completion_tokens:,}" if record.prompt_tokens else "",
        f"{record.tokens_per_s:.0f}" if record.tokens_per_s else "",
        f"{record.seconds:.1f} s",
        plain(record.preview[:_LONGEST_PREVIEW]) if record.preview else plain(record.path, MUTED),
    ]
