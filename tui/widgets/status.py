"""The status line at the bottom of every screen."""

from typing import TYPE_CHECKING, cast

from textual.content import Content

from tpuchat.protocol.messages import Phase
from tpuchat.protocol.records import Hardware, Plan, Reply
from tpuchat.session.session import Session
from tpuchat.text import format_speed, percent
from tpuchat.tui.dashboard import overrides
from tpuchat.tui.dashboard.reply import NEARLY_FULL, context_used, latest, speed
from tpuchat.tui.paint import MUTED, clickable, plain, spread
from tpuchat.tui.widgets.lines import LiveLines

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

_SEPARATOR = plain(" │ ", MUTED)
_SHORTEST_NAME = 12
_LEAST_NEEDED_FIRST = ("context", "speed", "thinking", "full context", "chips", "overrides", "serving")


class StatusLine(LiveLines):
    """Shows the model, what the engine is doing, the overrides, the chips, the speed and how full the context is."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def lay_out(self, width: int) -> list[Content]:
        """In a narrow terminal, shorten the model's name first, and then leave out figures."""
        model, state, figures = plain(self._model(), "bold"), self._state(), self._figures()
        room = width - state.cell_length - _SEPARATOR.cell_length - 1
        for name in _LEAST_NEEDED_FIRST:
            if len(_joined(figures)) + min(model.cell_length, _SHORTEST_NAME) > room:
                figures.pop(name, None)
        model = model.truncate(max(room - len(_joined(figures)), _SHORTEST_NAME), ellipsis=True)
        return [spread(Content.assemble(model, _SEPARATOR, state), _joined(figures), width)]

    def _model(self) -> str:
        names, loaded = self._session.names, self._session.engine.loaded
        return (
            names.with_adapter(loaded.setup)
            if loaded
            else names.short(self._session.settings.engine.model) or "tpuchat"
        )

    def _figures(self) -> dict[str, Content]:
        engine, reply = self._session.engine, latest(self._session)
        figures = {"serving": self._serving(), "thinking": self._thinking(reply)}
        if engine.placed and engine.plan:
            figures["overrides"] = clickable(overrides.counts(engine.plan), overrides.OPEN_SHARDING)
            figures["chips"] = clickable(plain(_chips(engine.placed.hardware, engine.plan)), "app.show_page('chips')")
        if engine.loaded:
            if reply and reply.setup == engine.loaded.setup and (tokens_per_s := speed(reply)):
                figures["speed"] = plain(format_speed(tokens_per_s))
            share = context_used(reply) / engine.loaded.setup.context
            if share > NEARLY_FULL:
                figures["full context"] = plain(f"! context {share:.0%}", "$text-warning")
            elif reply:
                figures["context"] = plain(f"context {percent(share)}")
        return {name: figure for name, figure in figures.items() if figure}

    def _serving(self) -> Content:
        """Say that the endpoint is on, since the chips may then be busy with no message in the chat."""
        endpoint = cast("ChatApp", self.app).endpoint if self.is_attached else None
        if endpoint is None:
            return Content("")
        label = f"serving {len(endpoint.traffic.open)}" if endpoint.traffic.open else "serving"
        return clickable(plain(label, "$text-secondary"), "app.show_page('serve')")

    def _thinking(self, reply: Reply | None) -> Content:
        """Show the thinking setting. Once a reply has been written with it, show what the template made of it."""
        templating, loaded = self._session.settings.templating, self._session.engine.loaded
        if templating.thinking is None:
            return Content("")
        is_tried = reply and loaded and (reply.templating, reply.setup) == (templating, loaded.setup)
        applied = reply.thinking if reply and is_tried else templating.thinking
        if applied == templating.thinking:
            return plain(f"think {applied}")
        return plain(f"! think {applied or 'n/a'}", "$text-warning")

    def _state(self) -> Content:
        engine = self._session.engine
        if engine.problem or engine.trouble:
            return plain(f"✗ {engine.activity}", "bold $text-error")
        # An optional shape holds the engine only briefly, so it is named only if a message is waiting for it.
        is_optional = engine.loaded is not None and engine.progress.phase is Phase.IDLE and not self._session.replies
        if engine.is_held_by_a_compile and not is_optional:
            return plain(f"◐ {engine.activity}", "$text-warning")
        if not engine.loaded or (engine.activity and not engine.is_held_by_a_compile):
            return plain(f"◐ {engine.activity}", "$text-primary")
        ready = plain("● Ready, completion mode" if self._session.is_in_completion_mode else "● Ready", "$text-success")
        left = len(engine.warm_up.pending)
        return ready + plain(f", {left} to compile", MUTED) if left else ready


def _chips(hardware: Hardware, plan: Plan) -> str:
    name = hardware.name.removeprefix("TPU ").removeprefix("NVIDIA ")
    chips = name if hardware.device == "cpu" and plan.tp_size == 1 else f"{plan.tp_size} × {name}"
    return f"{chips} {plan.quantize}" if plan.quantize else chips


def _joined(figures: dict[str, Content]) -> Content:
    """Join the figures with separators. `Content.join` would count one separator too many in its width."""
    return Content.assemble(*[part for figure in figures.values() for part in (_SEPARATOR, figure)][1:])
