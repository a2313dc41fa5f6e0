"""The screen that runs `/compare` on a file of prompts, and lists those whose replies differ."""

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets import Static

from tpuchat import logs
from tpuchat.config.prompts import Prompt
from tpuchat.config.settings import Values
from tpuchat.protocol.records import Problem
from tpuchat.session.compare_prompts import Pair, PromptComparison
from tpuchat.session.sides import returning_to_settings
from tpuchat.text import one_line
from tpuchat.tui.paint import MUTED, bar, fit, plain
from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.box import Box, marker
from tpuchat.tui.widgets.compare_side import SideBySide

_ALTERNATIVES = 5  # For every token of every reply, so more would take much memory.
_BAR_CELLS = 12
_PLACE_CELLS, _VERDICT_CELLS = 12, 22
_LONGEST_PROMPT = 600
_STILL_RUNNING = "The comparison is still running. Esc stops it."


class PairList(Box):
    """Lists prompts, each with how its two replies compare."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[Pair] = []
        self.cursor = 0

    @property
    def current(self) -> Pair | None:
        return self.pairs[self.cursor] if self.pairs else None

    def move_to(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self.pairs) - 1))
        self.redraw()
        self.call_after_refresh(self.reveal, self.cursor)

    def on_resize(self) -> None:
        self.move_to(self.cursor)

    def count_rows(self, width: int) -> int:
        return len(self.pairs)

    def row(self, y: int, width: int) -> Content:
        pair = self.pairs[y]
        style = "$text-error" if pair.problem else "$text-warning" if pair.differs else MUTED
        row = Content.assemble(
            marker(y == self.cursor),
            fit(plain(pair.prompt.place, MUTED), _PLACE_CELLS),
            fit(plain(pair.verdict, style), _VERDICT_CELLS),
            plain(one_line(pair.prompt.text, width)),
        )
        return self.highlighted(row, width) if y == self.cursor else fit(row, width)

    def item_at(self, x: int, y: int) -> int:
        return y


class ComparePromptsScreen(Page):
    HEADING = "Compare"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (18, "-medium"), (32, "-tall")]
    DEFAULT_CSS = """
    ComparePromptsScreen {
        PairList { height: auto; min-height: 3; max-height: 30%; }
        #prompt, #notices, #progress, #reply-notices { height: auto; max-height: 2; padding: 0 1; }
        #notices, #reply-notices { color: $text-warning; }
        #progress { text-wrap: nowrap; text-overflow: ellipsis; }
        Chart, StatsBox { display: none; }
        &.-short, &.-medium { CandidateList { display: none; } }
        &.-short #prompt, &.-short #reply-notices { display: none; }
        &.-tall #prompt { max-height: 4; }
    }
    """
    BINDINGS = [
        Binding("escape", "interrupt", "Stop"),
        Binding("escape", "dismiss", "Back"),
        Binding("ctrl+c", "interrupt", show=False),
        Binding("up", "move(-1)", "Prompt", key_display="↑↓"),
        Binding("down", "move(1)", show=False),
        Binding("home", "move_to(0)", show=False),
        Binding("end", "move_to(-1)", show=False),
        Binding("pageup", "scroll_both('page_up')", "Scroll the replies", key_display="PgUp PgDn"),
        Binding("pagedown", "scroll_both('page_down')", show=False),
        Binding("d", "toggle_all", "Different or all"),
    ]

    def __init__(self, prompts: list[Prompt], given: Values) -> None:
        super().__init__()
        self._comparison = PromptComparison(prompts, given, _ALTERNATIVES)
        self._list, self._replies = PairList(), SideBySide()
        self._prompt, self._notices, self._progress = Static(id="prompt"), Static(id="notices"), Static(id="progress")
        self._reply_notices = Static(id="reply-notices", classes="hidden")
        self._shown: Pair | None = None
        self._lists_all = False
        self._is_running = True
        # While the other side's settings are in force, nothing else may use or record them.
        self.ANSWER_FIRST = _STILL_RUNNING

    def body(self) -> ComposeResult:
        yield from (self._progress, self._notices, self._list, self._prompt, self._replies, self._reply_notices)

    def on_mount(self) -> None:
        self._show()
        self.run_in_background(self._compare, group="compare")

    def on_resize(self) -> None:
        self._show_heading()

    def on_box_clicked(self, event: Box.Clicked) -> None:
        if event.box is self._list:
            self.action_move_to(event.index)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Esc stops a comparison that is running, and otherwise goes back."""
        return {"interrupt": self._is_running, "dismiss": not self._is_running}.get(action, True)

    def action_interrupt(self) -> None:
        self.workers.cancel_group(self, "compare")

    def action_move(self, by: int) -> None:
        self.action_move_to(max(self._list.cursor + by, 0))

    def action_move_to(self, index: int) -> None:
        """An index of -1 is the last row."""
        self._list.move_to(len(self._list.pairs) if index < 0 else index)
        self._show_pair()

    def action_scroll_both(self, where: str) -> None:
        self._replies.scroll_both(where)

    def action_toggle_all(self) -> None:
        self._lists_all = not self._lists_all
        self._list_pairs()
        self.action_move_to(next((row for row, pair in enumerate(self._list.pairs) if pair is self._shown), 0))

    async def _compare(self) -> None:
        problem = None
        async with returning_to_settings(self.session):
            try:
                await self._comparison.run(self.session, self._show)
            except Exception as error:
                problem = logs.client_problem(error)
            finally:
                self.call_later(self._finish, problem)  # By then the settings are back, if not yet their model.

    def _finish(self, problem: Problem | None) -> None:
        """Leave what has been compared on the screen. With nothing to show, go back to the chat."""
        self._is_running, self.ANSWER_FIRST = False, ""
        self.refresh_bindings()
        self._show()
        if self._comparison.pairs:
            self.show_status(f"✗ {problem}" if problem else "", "$text-error")
            return
        if problem:
            self.chat_app.chat.show_error(problem)
        else:
            self.chat_app.chat.show_note("The comparison was stopped before both sides had answered a prompt.")
        self.return_to_chat()

    def _show(self) -> None:
        comparison = self._comparison
        done = bar(comparison.answered / (2 * len(comparison.prompts)), _BAR_CELLS)
        self._progress.update(done + plain(f" {comparison.activity}"))
        self._progress.display = self._is_running
        _warn(self._notices, comparison.notices)
        self._list_pairs()
        self._show_pair()

    def _list_pairs(self) -> None:
        pairs = self._comparison.pairs
        self._list.pairs = [pair for pair in pairs if self._lists_all or pair.differs or pair.problem]
        self._list.border_title = plain("All prompts" if self._lists_all else "Prompts whose replies differ")
        if_empty = "None." if pairs else "They are listed as the second side answers."
        self._list.show_note("" if self._list.pairs else if_empty)

    def _show_pair(self) -> None:
        pair = self._list.current
        self._prompt.visible = self._replies.visible = self._reply_notices.visible = pair is not None
        if pair and pair is not self._shown:
            self._prompt.update(plain("> ", MUTED) + plain(one_line(pair.prompt.text, _LONGEST_PROMPT)))
            self._replies.show([side.label for side in self._comparison.loaded_sides], *pair.outcomes)
            _warn(self._reply_notices, pair.notices)
        self._shown = pair
        self._show_heading()

    def _show_heading(self) -> None:
        comparison = self._comparison
        is_stopped = not self._is_running and len(comparison.pairs) < len(comparison.prompts)
        summary = plain(("Stopped after " if is_stopped else "") + comparison.summary)
        for line in self.query("#heading").results(Static):
            line.update(self._replies.with_legend(summary))
            line.remove_class("hidden")


def _warn(line: Static, notices: list[str]) -> None:
    line.update(plain("  ".join(f"! {notice}" for notice in notices)))
    line.set_class(not notices, "hidden")
