"""The status line at the bottom of the chat screen."""

from textual.content import Content

from tpuchat.protocol.messages import Phase
from tpuchat.protocol.records import Reply
from tpuchat.session.session import Session
from tpuchat.tui.paint import MUTED, plain, short_model
from tpuchat.tui.widgets.lines import LiveLines

NEARLY_FULL = 0.65  # Warn at this share of the context, since old turns start to be dropped at 75%.
_SPEED_TOKENS = 16
_SEPARATOR = plain(" │ ", MUTED)


def latest_reply(session: Session) -> Reply | None:
    """Return the newest reply on the branch that the engine has started, if it is among the last few messages."""
    replies = map(session.conversation.reply, reversed(session.conversation.branch[-6:]))
    return next((reply for reply in replies if reply and reply.setup), None)


def context_used(reply: Reply | None) -> int:
    return len(reply.prompt_token_ids) + len(reply.token_ids) if reply else 0


class StatusLine(LiveLines):
    """Shows the model, what the engine is doing, thinking, the device, the speed and how full the context is."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def lay_out(self, width: int) -> list[Content]:
        loaded, reply = self._session.engine.loaded, latest_reply(self._session)
        model = plain(short_model(self._session.settings.engine.model) or "tpuchat", "bold")
        figures = self._thinking_mark(reply)
        if loaded:
            setup, used = loaded.setup, context_used(reply)
            device = setup.chip.lower() if setup.device == "tpu" else setup.device
            chips = device if device == "cpu" and setup.tp_size == 1 else f"{device} ×{setup.tp_size}"
            figures.append(plain(f"{chips} {setup.quantize}" if setup.quantize else chips))
            if reply and (speed := _speed(reply)):
                figures.append(plain(f"{speed:.0f} tok/s"))
            full = used > NEARLY_FULL * setup.context
            figures.append(plain(f"{'! ' if full else ''}{used}/{setup.context}", "$text-warning" if full else ""))
        right = _SEPARATOR.join(figures)
        # In a narrow terminal, shorten the model's name first, since the engine's state matters more.
        state, room = self._state(), width - right.cell_length - 1
        model = model.truncate(max(room - state.cell_length - _SEPARATOR.cell_length, 8), ellipsis=True)
        left = Content.assemble(model, _SEPARATOR, state)  # `join` counts one separator too many in its width.
        return [left.truncate(max(room, 1), ellipsis=True, pad=True) + plain(" ") + right]

    def _thinking_mark(self, reply: Reply | None) -> list[Content]:
        """Show the thinking setting. Once a reply has been written with it, show what the template made of it."""
        templating, loaded = self._session.settings.templating, self._session.engine.loaded
        if templating.thinking is None:
            return []
        is_tried = reply and loaded and (reply.templating, reply.setup) == (templating, loaded.setup)
        applied = reply.thinking if reply and is_tried else templating.thinking
        if applied == templating.thinking:
            return [plain(f"think {applied}")]
        return [plain(f"! think {applied or 'n/a'}", "$text-warning")]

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
        settings = self._session.settings
        has_template = engine.loaded.has_chat_template or settings.templating.chat_template
        completing = settings.preferences.raw or not has_template
        ready = plain("● Ready, completion mode" if completing else "● Ready", "$text-success")
        return ready + plain(f", warming up {engine.warm_up_progress}", MUTED) if engine.warm_up_progress else ready


def _speed(reply: Reply) -> float | None:
    """Return tokens per second: the final figure for a finished reply, or else the average of the latest tokens."""
    if reply.finish_reason:
        return reply.timings.decode_tokens_per_s
    recent = [seconds for seconds in reply.token_seconds[-_SPEED_TOKENS - 1 :] if seconds][1:]
    return len(recent) / sum(recent) if recent else None
