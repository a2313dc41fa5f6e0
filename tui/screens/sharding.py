"""The Sharding screen (F6)."""

from typing import Literal

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets import Static

from tpuchat import files, text
from tpuchat.config import rules
from tpuchat.errors import Failure
from tpuchat.protocol.queries import Replan, Replanned
from tpuchat.protocol.records import Plan
from tpuchat.tui.paint import MUTED, bar, columns, plain, short_model, stack
from tpuchat.tui.screens.dialogs import AskText, Choose
from tpuchat.tui.screens.page import ListPage

_STYLES = [
    "colwise",
    "rowwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "unit_colwise",
    "packed_colwise",
    "embedding_rowwise",
    "replicate",
]
_SOURCES = {"default": MUTED, "auto": "$text-secondary", "user": "bold $text-warning"}


class ShardingScreen(ListPage):
    """Shows the loaded tp_plan, and lets the user edit a draft of it. The engine plans the draft at each change."""

    HEADING = "Sharding"
    BINDINGS = [
        Binding("left,minus", "chips(-1)", "Chips", key_display="←→"),
        Binding("right,plus", "chips(1)", show=False),
        Binding("enter", "restyle", "Style"),
        Binding("n", "add", "New rule"),
        Binding("r", "reset", "Reset"),
        Binding("f", "apply_fix", show=False),
        Binding("a", "apply", "Apply"),
        Binding("x", "export", "Export"),
    ]

    def body(self) -> ComposeResult:
        self._plan: Plan | None = None
        self._tp: int | Literal["auto"] = "auto"
        self._rules: dict[str, str] = {}
        self._replanned = Replanned()
        yield from (Static(id="memory", classes="legend"), Static(id="columns", classes="legend"), self.options)
        yield Static(classes="detail")

    def on_mount(self) -> None:
        self._show_loaded()
        self.set_interval(0.3, self._show_loaded)

    def on_resize(self) -> None:
        self._draw()

    def on_option_list_option_highlighted(self) -> None:
        rule = self._plan.rules.get(self._pattern) if self._plan else None
        lines = [plain(f"{self._pattern} = {rule.style}", "bold"), plain(f"{rule.reason}.")] if rule else []
        self.query_one(".detail", Static).update(
            stack(lines or ["One chip needs no rules. Press → to plan for more chips."])
        )

    def action_chips(self, by: int) -> None:
        if (loaded := self.session.engine.loaded) and self._plan:
            sizes = loaded.hardware.tp_sizes
            index = sizes.index(self._plan.tp_size if self._tp == "auto" else self._tp) + by
            self._tp = sizes[max(0, min(index, len(sizes) - 1))]
            self.run_in_background(self._replan)

    def action_restyle(self) -> None:
        async def choose(pattern: str, current: str) -> None:
            if style := await self.app.push_screen_wait(
                Choose(pattern, list(dict.fromkeys([*_STYLES, current])), current)
            ):
                self._rules[pattern] = style
                await self._replan()

        if self._plan and (pattern := self._pattern):
            current = self._rules.get(pattern) or self._plan.rules[pattern].style
            self.run_in_background(lambda: choose(pattern, current))

    def action_add(self) -> None:
        async def add() -> None:
            if typed := await self.app.push_screen_wait(AskText("PATTERN=STYLE, as in layers.*.mlp.up_proj=colwise")):
                self._rules |= rules.from_flags([typed])
                await self._replan()

        self.run_in_background(add)

    def action_reset(self) -> None:
        """Drop every override."""
        self._rules = {}
        self.run_in_background(self._replan)

    def action_apply_fix(self) -> None:
        """Take the valid rules that the planner suggested in place of the refused ones."""
        self._rules |= self._replanned.nearest_rules
        self.run_in_background(self._replan)

    def action_apply(self) -> None:
        async def apply() -> None:
            try:
                await self.session.change({"tp": self._tp, "tp_rules": dict(self._rules)})
            finally:
                self._plan = None  # Show whichever plan loads next, which is the previous one if this fails.

        if self._plan and not self._replanned.problem:
            self.show_status("Relaunching…")
            self.chat_app.run_in_background(apply)  # Run it on the app, since a relaunch may outlast this screen.

    def action_export(self) -> None:
        async def export(snippet: str) -> None:
            self.app.copy_to_clipboard(snippet)
            question = "The snippet was sent to the clipboard (OSC 52). Also save it as"
            if name := await self.app.push_screen_wait(AskText(question, "load_sharded.py")):
                self.show_status(f"Saved {files.write_new(files.typed_path(name), snippet)}")

        if plan := self._plan:
            self.run_in_background(lambda: export(plan.snippet))

    @property
    def _pattern(self) -> str:
        patterns = list(self._plan.rules) if self._plan else []
        return patterns[min(self.options.highlighted or 0, len(patterns) - 1)] if patterns else ""

    def _show_loaded(self) -> None:
        """Start the draft from the loaded plan, once the engine is ready."""
        engine = self.session.engine
        if engine.loaded is None:
            self.show_status(str(engine.problem or engine.activity))
        elif self._plan is None:
            self._plan, self._replanned = engine.loaded.plan, Replanned()
            self._tp, self._rules = engine.loaded.options.tp, dict(engine.loaded.options.tp_rules)
            self.set_heading_detail(short_model(self._plan.model))
            self.show_status()
            self._draw()

    async def _replan(self) -> None:
        self._replanned = await self.session.client.ask(Replan(self._tp, self._rules), Replanned)
        if problem := self._replanned.problem:
            if fix := self._replanned.nearest_rules:
                changes = ", ".join(f"{pattern.rpartition('.')[2]}={style}" for pattern, style in fix.items())
                raise Failure(problem.cause, f"Press `f` to use the nearest valid choice: {changes}")
            raise Failure(problem.cause, f"{problem.fix} `r` drops your overrides.")
        self._plan = self._replanned.plan
        self.show_status(self._plan.advice if self._plan else "", "$text-warning")
        self._draw()

    def _draw(self) -> None:
        if not (plan := self._plan):
            return
        self.query_one("#memory", Static).update(_memory(plan, predicted=self._replanned.plan is not None))
        widths = (max(self.size.width - 53, 12), 22, 8, 11, 9)
        self.query_one("#columns", Static).update(
            columns(("Rule", "Style", "Source", "Shard", "Per chip"), widths).stylize(MUTED)
        )
        index = self.options.highlighted or 0
        self.options.set_options(
            columns(
                (
                    pattern.rpartition(".*.")[2].removeprefix("model."),
                    rule.style,
                    plain(rule.source, _SOURCES[rule.source]),
                    text.shape(rule.shard_shape),
                    text.size(rule.bytes_per_rank) if rule.bytes_per_rank else "-",
                ),
                widths,
            )
            for pattern, rule in plan.rules.items()
        )
        self.options.highlighted = index
        self.on_option_list_option_highlighted()


def _memory(plan: Plan, predicted: bool) -> Content:
    state = (
        plain("predicted; `a` applies it", "bold $text-warning") if predicted else plain("as loaded", "$text-success")
    )
    parts = f"weights {text.size(max(plan.weight_bytes_per_rank))}, cache {text.size(max(plan.cache_bytes_per_rank))}"
    share = bar(plan.needed_bytes / plan.memory_bytes, 16, "$text-primary" if plan.fits else "$text-error")
    verdict = f" {'fits' if plan.fits else 'does not fit'} in {text.size(plan.memory_bytes)}: {parts}"
    return stack([plain(f"{plan.tp_size} × {plan.hardware}, ", "bold") + state, share + plain(verdict), ""])
