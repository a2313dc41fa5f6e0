"""The History screen (Ctrl+F), which searches, opens, renames and deletes saved chats."""

import time

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal

from tpuchat.store.search import Hit, search
from tpuchat.text import ago, one_line
from tpuchat.tui.paint import MUTED, plain, stack
from tpuchat.tui.screens.dialogs import AskText, Confirm
from tpuchat.tui.screens.page import ListPage
from tpuchat.tui.widgets.chat_preview import ChatPreview
from tpuchat.tui.widgets.picker import FilterBox

_LIMIT = 100
_WIDTH_FOR_A_PREVIEW = 110


class HistoryScreen(ListPage):
    HEADING = "History"
    DEFAULT_CSS = "HistoryScreen Picker { width: 1fr; }"
    BINDINGS = [
        Binding("enter", "open", "Open"),
        Binding("ctrl+o", "rename", "Rename"),
        Binding("ctrl+x", "delete", "Delete"),
    ]

    def body(self) -> ComposeResult:
        self._hits: list[Hit] = []
        self._box, self._preview = FilterBox(self.argument, "Search every message"), ChatPreview(self.session)
        yield self._box
        yield Horizontal(self.options, self._preview)

    def on_resize(self) -> None:
        self._preview.display = self.app.size.width >= _WIDTH_FOR_A_PREVIEW
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        async def preview() -> None:
            self._preview.show(self._current)

        if self._preview.display:
            self.run_in_background(preview, group="preview")

    def on_mount(self) -> None:
        self.run_in_background(self._search)

    def on_input_changed(self) -> None:
        self.run_in_background(self._search)

    def on_option_list_option_selected(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        async def open_chat(hit: Hit) -> None:
            self.session.chats.open(hit.chat, message_id=hit.message_id)
            self.return_to_chat()
            if hit.message_id and hit.message_id in self.session.conversation:
                self.chat_app.chat.transcript.show_match(self.session.conversation[hit.message_id])

        if hit := self._current:
            self.run_in_background(lambda: open_chat(hit), group="dialog")

    def action_rename(self) -> None:
        async def rename(hit: Hit) -> None:
            if title := await self.app.push_screen_wait(AskText("Title", hit.chat.title)):
                self.session.chats.rename(hit.chat.id, title)
                await self._search()

        if hit := self._current:
            self.run_in_background(lambda: rename(hit), group="dialog")

    def action_delete(self) -> None:
        async def delete(hit: Hit) -> None:
            if await self.app.push_screen_wait(Confirm(f"Delete “{hit.chat.title}” with all its branches?")):
                self.session.chats.delete(hit.chat.id)
                await self._search()

        if hit := self._current:
            self.run_in_background(lambda: delete(hit), group="dialog")

    @property
    def _current(self) -> Hit | None:
        return self._hits[self.options.highlighted or 0] if self._hits else None

    async def _search(self) -> None:
        self._hits = search(self.session.history, self._box.value, _LIMIT)
        self.options.set_options(
            stack(
                [
                    plain(one_line(hit.chat.title, 200) or "Untitled"),
                    plain(f"  {ago(time.time() - hit.chat.updated_at):<16}", "dim")
                    + plain(hit.excerpt or self.session.names.short(hit.chat.model), "dim"),
                ]
            )
            for hit in self._hits
        )
        self.options.highlighted = 0
        self.on_option_list_option_highlighted()
        more = f"Showing the latest {_LIMIT}. Type to find others." if len(self._hits) == _LIMIT else ""
        self.show_status(more if self._hits else "No chat matches." if self._box.value else "No chats yet.", MUTED)
