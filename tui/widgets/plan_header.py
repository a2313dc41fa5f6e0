"""The top of the Sharding screen: the chip counts to choose from, and the state of the plan."""

from textual.content import Content

from tpuchat.session.plan_draft import PlanDraft
from tpuchat.session.session import Session
from tpuchat.tui.dashboard import overrides
from tpuchat.tui.paint import MUTED, bar, clickable, plain, spread
from tpuchat.tui.widgets.lines import Lines

_LEAST_WIDTH_FOR_A_HINT = 60


def _arrow(text: str, by: int) -> Content:
    return clickable(plain(text, "bold $text-primary"), f"screen.step_chips({by})")


class PlanHeader(Lines):
    ALLOW_SELECT = False
    DEFAULT_CSS = "PlanHeader { height: 2; padding: 0 1; }"

    def __init__(self, session: Session, draft: PlanDraft) -> None:
        super().__init__()
        self._session, self._draft = session, draft

    def lay_out(self, width: int) -> list[Content]:
        state = self._state()
        if width < _LEAST_WIDTH_FOR_A_HINT:
            state = state.split(".")[0]
        counts = self._chip_counts(most=(width - state.cell_length - len("Chips ← → ")) // len("[16] "))
        return [spread(counts, state, width), self._summary(width).truncate(width, ellipsis=True)]

    def _chip_counts(self, most: int) -> Content:
        """Draw at most this many counts, around the one that is chosen."""
        draft, line = self._draft, plain("Chips ", "bold") + _arrow("← ", -1)
        known = draft.loaded or self._session.engine.placed
        counts = known.hardware.tp_sizes if known else []
        for count in sorted(sorted(counts, key=lambda count: abs(count - draft.tp))[: max(most, 1)]):
            if draft.plan and count == draft.tp:
                choice = plain(f"[{count}]", "bold reverse $text-primary")
            else:
                choice = plain(f" {count} ", "" if draft.plan and count in draft.plan.valid_tp_sizes else MUTED)
            line += clickable(choice, f"screen.set_chips({count})") + plain(" ")
        return line + _arrow("→", 1)

    def _state(self) -> Content:
        draft, engine = self._draft, self._session.engine
        if draft.is_applying:
            return plain("◐ Applying the plan", "bold $text-primary")
        if engine.problem:
            return plain("✗ Not loaded", "bold $text-error")
        if not engine.loaded or not draft.plan:
            return plain("◐ Loading", "bold $text-primary")
        if draft.refusal:
            return plain("✗ Refused", "bold $text-error")
        if not draft.plan.fits:
            return plain("✗ Does not fit", "bold $text-error")
        if draft.is_predicted:
            return plain("◆ Predicted. ", "bold $text-warning") + clickable(plain("Press a to apply"), "screen.apply")
        return plain("● Running this plan", "$text-success")

    def _summary(self, width: int) -> Content:
        """Say why the plan has this many chips, or while the engine loads, what it is doing."""
        engine, plan = self._session.engine, self._draft.plan
        if not engine.problem and (self._draft.is_applying or not engine.loaded):
            progress, line = engine.progress, plain(f"{engine.activity or 'Waiting for the engine'} ", "$text-primary")
            return line + bar(progress.done / progress.total, min(width // 3, 40)) if progress.total else line
        if not plan:
            return plain("")
        model = plain(self._session.names.short(plan.model), "bold")
        line = (
            model
            + plain(f" on {plan.tp_size} × {plan.hardware} in {plan.quantize or plan.dtype}")
            + plain(f", {plan.reason}", MUTED)
        )
        return spread(line, overrides.counts(plan), width)
