"""Draws where the latest reply's time went, and how full the context is."""

from textual.content import Content

from tpuchat.protocol.records import Reply
from tpuchat.session.session import Session
from tpuchat.text import format_speed, percent
from tpuchat.tui.paint import MUTED, bar, key_values, plain, section, sparkline
from tpuchat.tui.wrapping import wrapped

NEARLY_FULL = 0.65  # Warn at this share of the context, since old turns start to be dropped at 75%.
_SPEED_TOKENS = 16
_LABEL_WIDTH = len("First token  ")


def latest(session: Session) -> Reply | None:
    """Return the newest reply on the branch that the engine has started, if it is among the last few messages."""
    replies = map(session.conversation.reply, reversed(session.conversation.branch[-6:]))
    return next((reply for reply in replies if reply and reply.setup), None)


def context_used(reply: Reply | None) -> int:
    return len(reply.prompt_token_ids) + len(reply.token_ids) if reply else 0


def speed(reply: Reply) -> float | None:
    """Return tokens per second: the final figure for a finished reply, or else the average of the latest tokens."""
    if reply.finish_reason:
        return reply.timings.decode_tokens_per_s
    recent = [seconds for seconds in reply.token_seconds[-_SPEED_TOKENS - 1 :] if seconds][1:]
    return len(recent) / sum(recent) if recent else None


def draw(session: Session, width: int) -> list[Content]:
    if not ((reply := latest(session)) and reply.setup):
        return [section("Latest reply", "none yet", width)]
    timings, room = reply.timings, width - _LABEL_WIDTH
    rows: list[tuple[str, object]] = [("Prompt", f"{reply.input_tokens:,} tokens, {reply.cached_tokens:,} cached")]
    if reply.finish_reason:
        rows += [
            ("First token", f"{timings.first_token_s:.2f} s"),
            ("  prefill", f"{timings.prefill_s:.2f} s"),
            ("  compile", f"{timings.compile_s:.2f} s"),
        ]
    if timings.bandwidth_share is not None:
        of_peak = percent(timings.bandwidth_share) if timings.bandwidth_share else "<1%"  # It arrives rounded.
        rows.append(("Bandwidth", f"{of_peak} of the chip's peak"))
    if timings.drafted_tokens:
        rows.append(("Drafts", f"{timings.accepted_tokens} of {timings.drafted_tokens} accepted"))
    if steps := [seconds for seconds in reply.token_seconds if seconds][1:]:
        slowest = plain(f" max {max(steps) * 1000:.0f} ms")
        rows.append(("Per token", plain(sparkline(steps, room - slowest.cell_length), "$text-secondary") + slowest))

    loaded = session.engine.loaded
    share = context_used(reply) / (loaded.setup.context if loaded else reply.setup.context)
    style = "$text-warning" if share > NEARLY_FULL else "$text-success"
    rows.append(("Context", bar(share, room - 5, style) + plain(f"{percent(share):>5}", MUTED)))
    tokens_per_s = speed(reply)
    lines = [section("Latest reply", format_speed(tokens_per_s) if tokens_per_s else "", width)]
    lines += key_values(rows, _LABEL_WIDTH)
    if share > NEARLY_FULL:
        when = "are being" if reply.dropped_messages else "will soon be"
        lines += wrapped(plain(f"! The oldest turns {when} left out", "$text-warning"), width)
    return lines
