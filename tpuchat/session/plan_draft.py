"""A sharding plan that the user is editing. The engine's planner checks it after each change."""

import asyncio

from tpuchat.config import saving
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.queries import JudgeStyles, Replan, Replanned, StyleVerdict
from tpuchat.protocol.records import Loaded, Plan
from tpuchat.session.session import Session

Styles = dict[str, str]


class PlanDraft:
    """Starts as the loaded plan. Its steps run in the order in which they are called, however fast keys come."""

    def __init__(self, session: Session) -> None:
        self.loaded: Loaded | None = None  # What was loaded last. It stays while the engine restarts or has stopped.
        self.plan: Plan | None = None  # The latest plan that the planner accepted.
        self.previous: Plan | None = None  # What was loaded before the last apply.
        self.tp = 1
        self.overrides: Styles = {}
        self.refusal: Replanned | None = None  # Set while the planner refuses `tp` and `overrides`.
        self.is_applying = False
        self._session = session
        self._turn = asyncio.Lock()

    @property
    def is_predicted(self) -> bool:
        """Whether `plan` is a prediction, and not what was read back from the loaded ranks."""
        return self.loaded is not None and self.plan is not self.loaded.plan

    def follow_engine(self) -> None:
        """Start again from the engine's plan if it has loaded another, or has begun to."""
        engine = self._session.engine
        if self.is_applying or not engine.plan:
            return
        if engine.loaded is not self.loaded or (not engine.loaded and engine.plan is not self.plan):
            self.loaded, self.previous = engine.loaded, None
            self._accept(engine.plan)

    async def step_chips(self, by: int) -> None:
        async with self._turn:
            sizes = self._ready().hardware.tp_sizes
            await self._replan(sizes[max(0, min(sizes.index(self.tp) + by, len(sizes) - 1))], self.overrides)

    async def set_chips(self, count: int) -> None:
        async with self._turn:
            await self._replan(count, self.overrides)

    async def override(self, rules: Styles) -> None:
        async with self._turn:
            await self._replan(self.tp, self.overrides | rules)

    async def fix(self) -> None:
        """Take the valid rules that the planner suggested in place of the refused ones."""
        async with self._turn:
            if self.refusal and self.refusal.nearest_rules:
                await self._replan(self.tp, self.overrides | self.refusal.nearest_rules)
            elif self.refusal:
                raise BadInput("The planner has no fix for this change.", "Press Delete to undo it.")

    async def reset(self, pattern: str) -> None:
        """Undo a refused change, or else drop the pattern's override, or else go back to the loaded plan."""
        async with self._turn:
            loaded = self._ready()
            if self.refusal and self.plan:
                self._accept(self.plan)
            elif pattern in self.overrides:
                others = {other: style for other, style in self.overrides.items() if other != pattern}
                await self._replan(self.tp, others)
                if self.refusal:  # The overrides of one block depend on each other, so they go together.
                    kept = {other: style for other, style in others.items() if _block(other) != _block(pattern)}
                    await self._replan(self.tp, kept)
            else:
                self._accept(loaded.plan)

    async def verdicts(self, pattern: str) -> list[StyleVerdict]:
        async with self._turn:
            self._ready()
            plan = self._accepted()
            if plan.tp_size == 1:
                raise BadInput(
                    "One chip holds every weight whole, so there is no style to choose.", "Press → to add chips."
                )
            return await self._session.client.ask(JudgeStyles(self.tp, self.overrides, pattern), list[StyleVerdict])

    async def settled(self) -> Plan:
        """Return the plan once the changes so far have been checked. Raise BadInput if it could not be loaded."""
        async with self._turn:
            return self._loadable()

    async def apply(self) -> None:
        """Load the plan, and return when it is ready. If that fails, the previous plan is loaded again."""
        async with self._turn:
            before, plan = self._ready().plan, self._loadable()
            if not self.is_predicted:
                raise BadInput(
                    "This plan is loaded already.", "Press ← or → to change the chips, or Enter for a style."
                )
            self.is_applying = True
        try:
            await self._session.change({"tp": plan.tp_size, "tp_rules": plan.overrides})
        except Failure as failure:
            if not self._session.engine.loaded:  # The previous plan is on its way back.
                self._accept(before)
            raise Failure(f"The plan was not applied. {failure.problem.cause}", failure.problem.fix) from failure
        finally:
            self.is_applying = False
        self.follow_engine()
        if self.plan and not self.is_predicted and self.plan.model == before.model:
            self.previous = before

    async def save(self) -> None:
        """Save the chip count and the overrides to the model's section of the config file."""
        plan, controller = await self.settled(), self._session.controller
        if self.is_applying or not controller.settings.engine.model or not self._session.engine.loaded:
            raise BadInput("A plan cannot be saved until the model has loaded.")
        # An empty table is needed only to outrank overrides at the top level.
        rules = plan.overrides or ({} if controller.settings.general.get("tp_rules") else None)
        values = {"tp": plan.tp_size, "tp_rules": rules}
        controller.settings = saving.save(controller.settings, values, controller.settings.engine.model)

    def _ready(self) -> Loaded:
        self.follow_engine()
        if self._session.engine.problem:
            raise BadInput("The plan cannot change while the engine is stopped.", "Press Ctrl+R to start it.")
        if self.is_applying or not self.loaded or not self._session.engine.loaded:
            raise BadInput("The plan cannot change until the model has loaded.")
        return self.loaded

    def _accepted(self) -> Plan:
        if not self.plan:
            raise BadInput("There is no plan until the model has loaded.")
        if self.refusal:
            raise BadInput("Fix or undo the refused change first.")
        return self.plan

    def _loadable(self) -> Plan:
        if not (plan := self._accepted()).fits:
            raise BadInput("This plan does not fit in the chips' memory.")
        return plan

    def _accept(self, plan: Plan) -> None:
        self.plan, self.tp, self.overrides, self.refusal = plan, plan.tp_size, plan.overrides, None

    async def _replan(self, tp: int, overrides: Styles) -> None:
        loaded = self._ready()
        answer = await self._session.client.ask(Replan(tp, overrides), Replanned)
        if loaded is not self.loaded:  # Another model was loaded meanwhile.
            return
        if plan := answer.plan:
            is_as_loaded = (plan.tp_size, plan.overrides) == (loaded.plan.tp_size, loaded.plan.overrides)
            self._accept(loaded.plan if is_as_loaded else plan)
        else:
            self.tp, self.overrides, self.refusal = tp, overrides, answer


def _block(pattern: str) -> str:
    """Return the part of a layer that holds a pattern, such as "self_attn". It is empty outside the layers."""
    return pattern.partition(".*.")[2].partition(".")[0]
