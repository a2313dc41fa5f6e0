"""The Diff screen, which shows the output of `tpuchat diff`."""

import asyncio

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static, TabbedContent, TabPane

from tpuchat.catalog.locate import locate
from tpuchat.client import subcommand
from tpuchat.config.settings import model_key
from tpuchat.errors import BadInput
from tpuchat.protocol.diff import Diff
from tpuchat.session import diff_wording
from tpuchat.session.change_map import Cell, ChangeMap
from tpuchat.tui import actions
from tpuchat.tui.paint import MUTED, clickable, fit, key_values, plain, section, spaced, stack
from tpuchat.tui.screens.page import TabbedPage
from tpuchat.tui.widgets.change_map import ChangeMapView, coloured
from tpuchat.tui.widgets.drawn import Drawn
from tpuchat.tui.wrapping import wrap_paragraphs, wrapped

_MOST_LISTED = 10
_LINE_STYLES = {"+": "$text-success", "-": "$text-error", "@": MUTED}
_USAGE = "Write /diff BEFORE AFTER, or /diff AFTER to start from the current model."


class DiffScreen(TabbedPage):
    HEADING = "Diff"

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._diff: Diff | None = None
        self._legend: list[tuple[str, str]] = []
        self._largest: list[Cell] = []
        self._view = ChangeMapView()

    def body(self) -> ComposeResult:
        with TabbedContent():
            with TabPane("Weights"):
                summary, largest = Drawn(self._summary, id="summary"), Drawn(self._largest_changes, id="largest")
                yield VerticalScroll(summary, self._view, largest, can_focus=False)
                yield Drawn(self._legend_as_a_rule, id="legend")
                yield Static(id="cell")
            for title, draw in (("Config", self._config), ("Tokenizer", self._tokenizer), ("Template", self._template)):
                with TabPane(title, id=title.lower()):
                    yield VerticalScroll(Drawn(draw, id=f"{title.lower()}-changes"))

    def on_mount(self) -> None:
        self.run_in_background(self._compare)

    def on_change_map_view_moved(self) -> None:
        if cell := self._view.cursor:
            title = plain(cell.name, "bold") + plain(f"  {diff_wording.headline(cell)}")
            self.query_one("#cell", Static).update(stack([title, *diff_wording.details(cell)]))

    def action_pick(self, index: int) -> None:
        self._view.select(self._largest[index])

    async def _compare(self) -> None:
        self.show_status("Reading the configs and headers…")
        command, after = await self._command()
        self._diff = diff = await subcommand.run(command, after, Diff, self.show_status)
        self.set_heading_detail(" → ".join(self.session.names.short(name) for name in (diff.before, diff.after)))
        self.show_status(" ".join(diff.notices))
        change_map = ChangeMap(diff)
        self._legend, self._largest = change_map.legend(), change_map.ranked()[:_MOST_LISTED]
        self._view.show(change_map)
        for drawn in self.query(Drawn):
            drawn.redraw()
        configs = diff.config or diff.generation_config or diff.adapter_config
        changed = {"config": configs, "tokenizer": diff.tokenizer or diff.tokens, "template": diff.chat_template}
        for name in filter(changed.get, changed):
            self.query_one(TabbedContent).get_tab(name).label = f"{name.title()} (changed)"

    async def _command(self) -> tuple[list[str], str]:
        """Return the command and its last operand. With one name, an adapter is compared with its own base."""
        options = self.session.settings.engine
        names = [model_key(word) for word in actions.words(self.argument)]
        if not names and (current := options.adapter or options.model):
            names = [current]
        if len(names) not in (1, 2):
            raise BadInput("/diff needs one or two checkpoints.", _USAGE)
        *before, after = names
        command = ["diff", *(["--trust-remote-code"] if options.trust_remote_code else [])]
        loaded_base = [
            f"--base={options.model}",
            *([f"--base-revision={options.revision}"] if options.revision else []),
        ]
        if not before and after == options.adapter and options.model:
            command += loaded_base
        elif not before and not (await asyncio.to_thread(locate, after)).is_adapter:
            if not options.model or (after == options.model and not options.adapter):
                raise BadInput(f"There is nothing to compare {after} with.", _USAGE)
            before = [options.adapter or options.model]
            if options.adapter:
                command += loaded_base
            elif options.revision:
                command.append(f"--before-revision={options.revision}")
        return command + before, after

    def _summary(self, width: int) -> list[Content]:
        return wrapped(plain(diff_wording.summary(self._diff)), width) if self._diff else []

    def _legend_as_a_rule(self, width: int) -> list[Content]:
        if not self._legend:
            return []
        keys = (coloured(symbols) + plain(f" {meaning}", MUTED) for symbols, meaning in self._legend)
        *lines, last = wrapped(Content("   ").join(keys), width)
        return [*lines, last + plain(f" {'─' * width}"[: width - last.cell_length], MUTED)]

    def _largest_changes(self, width: int) -> list[Content]:
        if not self._largest:
            return []
        lines = key_values([(cell.name, diff_wording.headline(cell)) for cell in self._largest])
        rows = (clickable(fit(line, width), f"screen.pick({index})") for index, line in enumerate(lines))
        return [Content(""), section("Largest changes", "", width), *rows]

    def _config(self, width: int) -> list[Content]:
        sections = diff_wording.config_sections(self._diff) if self._diff else []
        return spaced(*([section(title, "", width), *_table(rows, "unchanged", width)] for title, rows in sections))

    def _tokenizer(self, width: int) -> list[Content]:
        diff = self._diff
        return _table(diff_wording.tokenizer(diff), diff_wording.if_empty(diff), width) if diff else []

    def _template(self, width: int) -> list[Content]:
        if not (diff := self._diff):
            return []
        lines = (plain(line, _LINE_STYLES.get(line[:1], "")) for line in diff.chat_template)
        parts = [part for line in lines for part in wrapped(line, width, at_spaces=False)]
        return parts or _table([], diff_wording.if_empty(diff), width)


def _table(rows: diff_wording.Rows, if_empty: str, width: int) -> list[Content]:
    return wrap_paragraphs(key_values(rows), width) if rows else [plain(f"{if_empty.capitalize()}.", MUTED)]
