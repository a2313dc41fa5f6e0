"""Shows the engine's start as a short list of steps, which folds into one line."""

from textual.content import Content

from tpuchat import text
from tpuchat.client.engine_state import EngineState
from tpuchat.protocol.messages import Phase
from tpuchat.protocol.records import Compile
from tpuchat.session.session import Session
from tpuchat.session.wording import describe_chips_in_use
from tpuchat.tui.paint import MUTED, bar, clickable, plain
from tpuchat.tui.widgets.lines import LiveLines
from tpuchat.tui.wrapping import wrapped

_STEPS = ("Find the hardware", "Plan the memory", "Load the weights", "Compile")
_FIND, _PLAN, _LOAD, _COMPILE, _READY = range(5)
_VIEWS = ("lens", "score", "activations", "attention")  # Their compiles are no part of the start.
_TITLE_WIDTH = 21
_BAR_WIDTH = 16


class Startup(LiveLines):
    """All steps are in view while an empty chat waits for the engine. Otherwise they are folded until asked for."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.unfolded = False
        self._session = session

    def lay_out(self, width: int) -> list[Content]:
        engine = self._session.engine
        if engine.problem:
            return []  # The banner says what happened.
        if not (engine.loaded or self._session.conversation.branch):
            return _steps(engine, width)
        state = plain(_readiness(engine), MUTED) if engine.loaded else _progress(engine)
        line = plain("▾ " if self.unfolded else "▸ ", MUTED) + state
        headline = clickable(line.truncate(width, ellipsis=True), "fold")
        return [headline, *(step.pad_left(2) for step in _steps(engine, width - 2))] if self.unfolded else [headline]

    def action_fold(self) -> None:
        self.unfolded = not self.unfolded
        self.redraw()


def _current_step(engine: EngineState) -> int:
    if engine.loaded:
        return _READY
    if not engine.placed:
        return _FIND
    if not engine.plan:
        return _PLAN
    return _COMPILE if engine.progress.phase is Phase.WARMING_UP else _LOAD


def _steps(engine: EngineState, width: int) -> list[Content]:
    lines, current, room = [], _current_step(engine), max(width - _TITLE_WIDTH, 8)
    for step, title in enumerate(_STEPS):
        if step < current:
            start, details = (
                plain("✓ ", "$text-success") + plain(title),
                wrapped(plain(_outcome(engine, step), MUTED), room),
            )
        elif step == current:
            start, details = (
                plain(f"◐ {title}", "bold $text-primary"),
                [_progress(engine).truncate(room, ellipsis=True)],
            )
        else:
            start, details = plain(f"○ {title}", MUTED), [Content("")]
        lines.append(start.truncate(_TITLE_WIDTH, pad=True) + details[0])
        lines += [line.pad_left(_TITLE_WIDTH) for line in details[1:]]
    return lines


def _outcome(engine: EngineState, step: int) -> str:
    """Say what came of a step that is done."""
    assert engine.placed
    hardware, plan = engine.placed.hardware, engine.plan
    if step == _FIND or not plan:
        return f"{hardware.name}: {hardware.reason}"
    if step == _PLAN:
        memory = f"{text.size(plan.needed_bytes)} of {text.size(plan.memory_bytes)}"
        if plan.tp_size == hardware.count == 1:
            return f"{memory}, with a context of {plan.context:,} tokens"
        each = "each of " if plan.tp_size > 1 else ""
        return f"{memory} on {each}{describe_chips_in_use(hardware, plan.tp_size)}, {plan.reason}"
    if step == _LOAD:
        return f"{text.size(sum(plan.weight_bytes_per_rank))} in {plan.quantize or plan.dtype}"
    return _compiled(engine) or "Nothing to compile"


def _progress(engine: EngineState) -> Content:
    """Say what the engine is doing, after a bar if it is known how much is left."""
    done, total = engine.progress.done, engine.progress.total
    if engine.progress.phase is Phase.WARMING_UP:
        done = len(_warm_up_compiles(engine))
        total = done + len(engine.warm_up.pending)
    return bar(done / total, _BAR_WIDTH) + plain(f" {engine.activity}") if total else plain(engine.activity)


def _readiness(engine: EngineState) -> str:
    assert engine.loaded
    where = describe_chips_in_use(engine.loaded.hardware, engine.loaded.setup.tp_size)
    return ", ".join(filter(None, (f"Ready on {where}", _compiled(engine))))


def _compiled(engine: EngineState) -> str:
    compiles = _warm_up_compiles(engine)
    done, left = len(compiles), len(engine.warm_up.pending)
    if left:
        return f"{done} of {text.plural(done + left, 'program')} compiled"
    how = "loaded from the cache" if all(compile.cached for compile in compiles) else "compiled"
    return f"{text.plural(done, 'program')} {how}" if done else ""


def _warm_up_compiles(engine: EngineState) -> list[Compile]:
    return [one for one in engine.compiles if one.rank == 0 and not one.unexpected and one.kind not in _VIEWS]
