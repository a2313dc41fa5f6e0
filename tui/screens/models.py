"""The Models screen (F3), which lists local models, searches the Hub, and downloads and loads models."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Static

from tpuchat import text
from tpuchat.catalog import local
from tpuchat.catalog.search import Listing, search_hub
from tpuchat.client import subcommand
from tpuchat.config.settings import model_key
from tpuchat.protocol.description import LocalModel
from tpuchat.session.wording import describe_fit
from tpuchat.tui.paint import MUTED, columns, plain, stack
from tpuchat.tui.screens.dialogs import Confirm
from tpuchat.tui.screens.page import ListPage
from tpuchat.tui.widgets.picker import FilterBox

_TYPING_PAUSE_SECONDS = 0.4
_TO_START_WITH = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": "small enough for a CPU",
    "Qwen/Qwen3-0.6B": "small, and shows its reasoning",
    "Qwen/Qwen3-8B": "a good first model for a TPU",
    "zai-org/GLM-4-9B-0414": "2 KV heads, so F6 has repairs",
}


class _Row(NamedTuple):
    model: str
    size: str = ""
    where: str = ""
    details: str = ""


class ModelsScreen(ListPage):
    HEADING = "Models"
    BINDINGS = [
        Binding("enter", "load", "Load"),
        Binding("f4", "app.press('inspect')", "Inspect", priority=True),
        Binding("ctrl+s", "download", "Download or cancel"),
        Binding("ctrl+x", "delete", "Delete"),
    ]

    def body(self) -> ComposeResult:
        self._local: list[LocalModel] = []
        self._found: list[Listing] = []
        self._rows: list[_Row] = []
        self._downloading: set[str] = set()
        self._box, self._titles = (
            FilterBox(placeholder="Search the Hub, or type an id, a path or a gs:// URL"),
            Static(classes="column-titles"),
        )
        self._detail = Static(classes="detail")
        yield from (self._box, self._titles, self.options, self._detail)

    def on_resize(self) -> None:
        self._draw()

    def on_mount(self) -> None:
        self.run_in_background(self._list_local, group="local")
        self.set_interval(0.3, self._follow_downloads)

    def on_input_changed(self) -> None:
        self._found, self.options.highlighted = [], 0
        self._draw()
        self.run_in_background(self._search, group="search")

    def on_option_list_option_highlighted(self) -> None:
        """Show the whole of the row, since its columns may be cut."""
        row = self._rows[self.options.highlighted or 0] if self._rows else _Row("")
        self._detail.update(stack([plain(row.model, "bold"), " · ".join(filter(None, row[1:]))]))

    def on_option_list_option_selected(self) -> None:
        self.action_load()

    def action_load(self) -> None:
        self._draw()  # Enter can arrive before the Changed event for the last letters typed.
        if model := self._current:
            self.return_to_chat()
            self.chat_app.action_command("model", model)

    def argument_for(self, page: str) -> str:
        return self._current if page == "inspect" else ""

    async def action_download(self) -> None:
        downloads = self.session.downloads
        if (model := self._current) in downloads.progress:
            await downloads.cancel(model)
            self.show_status("Cancelled. Finished files are kept, and Ctrl+S fetches the rest.")
        elif model:
            downloads.start(model)
            self._downloading.add(model)
            self.show_status()

    def action_delete(self) -> None:
        async def delete(model: str) -> None:
            if await self.app.push_screen_wait(Confirm(local.deletion_question(model_key(model)))):
                await self.session.downloads.cancel(model)
                self.show_status(f"Freed {text.size(await asyncio.to_thread(local.delete, model_key(model)))}.")
                self.run_in_background(self._list_local, group="local")

        if model := self._current:
            self.run_in_background(lambda: delete(model))

    @property
    def _typed(self) -> str:
        return self._box.value.strip()

    @property
    def _current(self) -> str:
        return self._rows[self.options.highlighted or 0].model if self._rows else ""

    async def _list_local(self) -> None:
        """List the local models immediately, then add how each fits, which needs torch and a subprocess."""
        loaded = self.session.engine.loaded
        used = [*self.session.history.models(), *([loaded.options.model or ""] if loaded else [])]
        folders = [name for name in dict.fromkeys(used) if Path(name).is_absolute()]
        self._local = await asyncio.to_thread(local.find, folders)
        self._draw()
        options = self.session.settings.engine
        self._local = await subcommand.run(
            ["models", "list", "--device", options.device, "--dtype", options.dtype], None, list[LocalModel]
        )
        self._draw()

    async def _search(self) -> None:
        self.show_status()
        if (typed := self._typed) and not typed.startswith((".", "/", "~", "gs:")):
            await asyncio.sleep(_TYPING_PAUSE_SECONDS)
            self.show_status("Searching the Hub…")
            self._found = await asyncio.to_thread(search_hub, typed)
            self.show_status("" if self._found else "Nothing on the Hub matches.")
            self._draw()

    def _follow_downloads(self) -> None:
        downloads = self.session.downloads
        if ended := self._downloading - downloads.progress.keys():
            self.run_in_background(self._list_local, group="local")
            for model in ended & downloads.failures.keys():
                self.show_status(f"✗ {downloads.failures[model]}", "$text-error")
        self._downloading = set(downloads.progress)
        if self._downloading or ended:
            self._draw()

    def _build_rows(self) -> list[_Row]:
        """Return the matching local models, downloads and suggestions, the Hub's results, and the typed text itself."""
        typed, progress = self._typed, self.session.downloads.progress
        rows = {
            local_model.model: _Row(
                local_model.model, text.size(local_model.bytes), "this host", describe_fit(local_model) or "checking…"
            )
            for local_model in self._local
        }
        rows |= {model: _Row(model) for model in progress if model not in rows}
        rows |= {model: _Row(model, "", "the Hub", why) for model, why in _TO_START_WITH.items() if model not in rows}
        rows = {model: row for model, row in rows.items() if typed.lower() in model.lower()}
        for listing in self._found:
            details = ("gated, " if listing.gated else "") + f"{text.count(listing.downloads or 0)} downloads"
            size = f"{text.count(listing.parameters)} params" if listing.parameters else ""
            rows.setdefault(listing.id, _Row(listing.id, size, "the Hub", details))
        if typed:  # A full id or path comes first, so that Enter loads it and not a longer name with the same start.
            exact = rows.pop(typed, _Row(typed, details="try this name"))
            rows = {typed: exact} | rows if "/" in typed else rows | {typed: exact}
        return [
            row._replace(details=progress.get(row.model, row.details).removeprefix("Downloading "))
            for row in rows.values()
        ]

    def _draw(self) -> None:
        chosen = self._current if self.options.highlighted else ""
        self._rows, loaded = self._build_rows(), self.session.settings.engine.model
        width = self.app.size.width - 3
        name_width = max(min(width - 42, width // 2), 16)
        widths = (2, name_width, 14, 11, max(width - name_width - 26, 2))
        self._titles.update(columns(("", "Model", "Size", "Where", "Notes"), widths).stylize(MUTED))
        self.options.set_options(
            columns(
                (
                    "●" if row.model == loaded else "",
                    _truncate_left(row.model, widths[1] - 1),
                    row.size,
                    plain(row.where, "dim"),
                    plain(row.details, "dim"),
                ),
                widths,
            )
            for row in self._rows
        )
        self.options.highlighted = next((index for index, row in enumerate(self._rows) if row.model == chosen), 0)
        self.on_option_list_option_highlighted()


def _truncate_left(name: str, width: int) -> str:
    return name if len(name) <= width else "…" + name[1 - width :]
