"""The Sharding screen (F6)."""

from functools import partial

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content

from tpuchat import files, paths
from tpuchat.config import rules
from tpuchat.protocol.records import Plan
from tpuchat.session.plan_draft import PlanDraft
from tpuchat.session.wording import describe_chips_in_use
from tpuchat.tui import plan_text
from tpuchat.tui.dashboard.overrides import short_name
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.screens.dialogs import AskPath, AskText
from tpuchat.tui.screens.editing_page import EditingPage
from tpuchat.tui.screens.style_picker import StylePicker
from tpuchat.tui.widgets import cut_picture
from tpuchat.tui.widgets.drawn import Drawn
from tpuchat.tui.widgets.plan_header import PlanHeader
from tpuchat.tui.wrapping import wrap_paragraphs

_SCRIPT = "load_sharded.py"
_ROOMY, _SHORT, _NARROW = 32, 18, 60  # The rows and columns at which the layout changes.


class ShardingScreen(EditingPage):
    """Shows the loaded tp_plan, and lets the user edit a draft of it. The engine plans the draft at each change."""

    HEADING = "Sharding"
    BINDINGS = [
        Binding("left,minus", "step_chips(-1)", show=False),
        Binding("right,plus", "step_chips(1)", show=False),
        Binding("enter", "edit", "Style"),
        Binding("o", "add", "Add override"),
        Binding("delete,backspace", "reset", "Reset"),
        Binding("f", "fix", show=False),
        Binding("a", "apply", "Apply"),
        Binding("x", "export", "Export"),
        Binding("s", "save", "Save"),
    ]
    DEFAULT_CSS = """
    ShardingScreen {
        .plan-box { padding: 0 1; border-top: solid $border-blurred; border-title-color: $text-primary;
                    border-title-style: bold; }
        #plan-rules { height: 1fr; padding: 0; border: none; }
        #plan-columns { height: 1; padding: 0 1; }
        #plan-weight { height: 8; }
        #plan-picture { width: 43%; height: 100%; }
        #plan-notes { width: 1fr; height: 100%; }
        #plan-problem { padding: 0 1; max-height: 8; }

        &.roomy .plan-box, &.roomy #plan-rules { border: round $border-blurred; }
        &.roomy #plan-weight { height: 1fr; }
        &.roomy #plan-picture { width: 60%; }
        &.narrow #plan-picture { width: 100%; }
        &.refused #plan-memory { display: none; }
        &.narrow #plan-notes, &.short #plan-weight, &.tiny #plan-memory { display: none; }
    }
    """

    def body(self) -> ComposeResult:
        self._draft = PlanDraft(self.session)
        self._drawn: tuple[Plan | None, int] = (None, 0)  # The plan and the width that the list was filled for.
        self._suggested = ""  # The pattern on which the screen, and not the user, last put the cursor.
        self._steps: list[str] = []  # What the engine has been doing since it began to load, in order.
        self._rules = Vertical(Drawn(self._column_titles, "plan-columns"), self.options, id="plan-rules")
        self._picture, self._memory = Drawn(self._draw_picture, "plan-picture"), Drawn(self._draw_memory, "plan-memory")
        self._notes = VerticalScroll(Drawn(self._draw_notes, "plan-text"), id="plan-notes", can_focus=False)
        for box in (self._rules, self._picture, self._notes, self._memory):
            box.add_class("plan-box")
        yield PlanHeader(self.session, self._draft)
        yield from (self._rules, Horizontal(self._picture, self._notes, id="plan-weight"), self._memory)
        yield Drawn(self._draw_problem, "plan-problem")

    def redraw(self) -> None:
        draft, (width, height) = self._draft, self.size
        draft.follow_engine()
        self._note_step()
        sizes = {"roomy": height >= _ROOMY, "short": height < _SHORT, "tiny": height < 13, "narrow": width < _NARROW}
        for name, holds in sizes.items():
            self.set_class(holds, name)
        self.set_class(draft.refusal is not None, "refused")
        if draft.plan is not self._drawn[0] or self._list_width != self._drawn[1]:
            self._fill_list()
        rule = draft.plan.rules.get(self._pattern) if draft.plan else None
        titles = {
            self._rules: plain("Rules"),
            self._picture: plain(short_name(self._pattern) or "Weight"),
            self._notes: plain("Progress" if self._steps else rule.style if rule else "Whole" if self._pattern else ""),
            self._memory: plan_text.memory_title([plan for _, plan in self._compared]),
        }
        for box, title in titles.items():
            if title and not sizes["roomy"]:  # Only a border with corners leaves a space around its title.
                title = plain(" ") + title + plain(" ")
            if box.border_title != title.markup:
                box.border_title = title
        self._rules.styles.height = (
            min(max(self.options.option_count, 6) + 3, height * 2 // 5) if sizes["roomy"] else None
        )
        for widget in (*self.query(Drawn), *self.query(PlanHeader)):
            widget.redraw()

    def action_step_chips(self, by: int) -> None:
        self.change(partial(self._draft.step_chips, by))

    def action_set_chips(self, count: int) -> None:
        self.change(partial(self._draft.set_chips, count))

    def action_edit(self) -> None:
        async def choose(pattern: str) -> None:
            verdicts, plan = await self._draft.verdicts(pattern), self._draft.plan
            if plan and self.is_open and self.is_current:
                current = rule.style if (rule := plan.rules.get(pattern)) else ""
                self.app.push_screen(StylePicker(pattern, current, verdicts), self._override)

        self._suggested = ""
        if self._pattern:
            self.change(partial(choose, self._pattern))

    def action_add(self) -> None:
        async def add(typed: str) -> None:
            await self._draft.override(rules.from_flags([typed]))

        question = "Add an override. Write PATTERN=STYLE, as in layers.*.mlp.up_proj=colwise"
        self.app.push_screen(AskText(question), lambda typed: self.change(partial(add, typed)) if typed else None)

    def action_reset(self) -> None:
        self.change(partial(self._draft.reset, self._pattern))

    def action_fix(self) -> None:
        self.change(self._draft.fix)

    def action_apply(self) -> None:
        async def apply() -> None:
            await self._draft.apply()
            if (loaded := self.session.engine.loaded) and self._draft.previous:
                where = describe_chips_in_use(loaded.hardware, loaded.plan.tp_size)
                self.say(f"✓ The model now runs on {where}. Press s to save this plan.")

        self.change(apply)

    def action_export(self) -> None:
        async def write(name: str, snippet: str) -> None:
            self.say(f"✓ Saved the Python that loads this plan as {files.write_new(files.typed_path(name), snippet)}")

        async def export() -> None:
            snippet = (await self._draft.settled()).snippet
            self.chat_app.copy(snippet)
            if self.is_open and self.is_current:
                dialog = AskPath("The Python that loads this plan was copied. Also save it as", _SCRIPT)
                self.app.push_screen(dialog, lambda name: self.change(partial(write, name, snippet)) if name else None)

        self.change(export)

    def action_save(self) -> None:
        async def save() -> None:
            await self._draft.save()
            later = " It is not loaded yet." if self._draft.is_predicted else ""
            self.say(f"✓ Saved this plan for this model in {paths.config_file()}.{later}")

        self.change(save)

    def _override(self, overrides: dict[str, str] | None) -> None:
        if overrides:
            self.change(partial(self._draft.override, overrides))

    @property
    def _pattern(self) -> str:
        patterns = list(self._drawn[0].cuts) if self._drawn[0] else []
        return patterns[self.options.highlighted or 0] if patterns else ""

    @property
    def _list_width(self) -> int:
        return max(self.size.width - (5 if self.has_class("roomy") else 3), 10)  # Less borders, padding and scrollbar.

    @property
    def _compared(self) -> list[tuple[str, Plan]]:
        """The plans whose memory is drawn, each with its label."""
        draft = self._draft
        if not draft.plan:
            return []
        if before := draft.loaded.plan if draft.loaded and draft.is_predicted else draft.previous:
            return [("Before", before), ("After", draft.plan)]
        return [("Now" if self.session.engine.loaded else "Planned", draft.plan)]

    def _fill_list(self) -> None:
        """Fill the list. The cursor stays on a weight that the user chose, and otherwise goes to the most telling."""
        plan, selected = self._draft.plan, self._pattern
        self._drawn = plan, self._list_width
        self.options.set_options(plan_text.rows(plan, self._list_width) if plan else [])
        if plan and plan.cuts:
            if selected == self._suggested or selected not in plan.cuts:
                selected = self._suggested = plan_text.most_telling(plan)
            self.options.highlighted = list(plan.cuts).index(selected)
            self.call_after_refresh(self.options.scroll_to_highlight)

    def _note_step(self) -> None:
        engine = self.session.engine
        compiling = engine.compiling
        step = f"Compiling {compiling.kind} {compiling.shape}" if compiling else engine.progress.activity
        if engine.problem or (engine.loaded and not self._draft.is_applying):
            self._steps.clear()
        elif step and [step] != self._steps[-1:]:
            self._steps.append(step)

    def _column_titles(self, _: int) -> list[Content]:
        return [plan_text.column_titles(self._list_width)]

    def _draw_picture(self, width: int) -> list[Content]:
        if not ((plan := self._drawn[0]) and self._pattern):
            why = "This model's weights cannot be drawn." if plan else "There is no plan yet."
            return wrap_paragraphs([plain(why, MUTED)], width)
        return cut_picture.draw(plan.cuts[self._pattern], plan.tp_size, width, max(self._picture.size.height, 2))

    def _draw_notes(self, width: int) -> list[Content]:
        if self._steps:
            *done, current = self._steps[-max(self._notes.size.height, 1) :]
            lines = [plain("✓ ", "$text-success") + plain(step, MUTED) for step in done]
            return [*lines, plain(f"◐ {current}", "$text-primary")]
        if not ((plan := self._drawn[0]) and self._pattern):
            return []
        notes, facts = plan_text.notes(plan, self._pattern), plan_text.facts(plan, self._pattern)
        if self.has_class("roomy"):
            return wrap_paragraphs([*(part for note in notes for part in (note, plain(""))), *facts], width)
        lines = wrap_paragraphs([*notes, *facts[1:]], width)
        return (
            lines if len(lines) <= self._notes.size.height else wrap_paragraphs(notes, width)
        )  # The list has sizes too.

    def _draw_memory(self, width: int) -> list[Content]:
        most_rows = self.size.height // 4 if self.has_class("roomy") else 0
        return (
            plan_text.memory(self._compared, width, most_rows) if self._compared else [plain("Not known yet.", MUTED)]
        )

    def _draw_problem(self, width: int) -> list[Content]:
        """Say what stands in the way of the plan, for as long as it does."""
        problem = None if self._draft.is_applying else self.session.engine.problem
        if not (found := (problem.cause, problem.fix) if problem else plan_text.obstacle(self._draft)):
            return []
        cause, fix = found
        return wrap_paragraphs([plain(f"✗ {cause}", "$text-error"), *([plain(fix)] if fix else [])], width)
