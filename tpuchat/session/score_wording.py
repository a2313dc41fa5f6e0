"""Scores in words and tables, which the commands and the app share."""

from collections.abc import Sequence

from tpuchat.plot import number
from tpuchat.session.scores import KL_TOP_TOKENS, Checkpoint, Score
from tpuchat.text import plural

Row = tuple[str, ...]
_FIGURES = ("TOKENS", "LOSS", "PERPLEXITY", "BITS/BYTE")


def figures_table(score: Score) -> list[Row]:
    """A heading, and a row for the score and for the side that it is compared with."""
    sides = [score, *([score.against.score] if score.against else [])]
    return [("MODEL", *_FIGURES), *((side.label, *_figures(side)) for side in sides)]


def run_table(checkpoints: Sequence[Checkpoint]) -> list[Row]:
    """A heading, and a row for each checkpoint. One that has no score has only its name, its step and "failed"."""
    is_compared = any(one.score and one.score.against and one.score.against.kl is not None for one in checkpoints)
    heading = ("CHECKPOINT", "STEP", *_FIGURES, *(("KL", "SAME TOP") if is_compared else ()))
    rows = [heading]
    for name, _, step, score, _ in checkpoints:
        row = (name, "" if step is None else str(step), *(_figures(score) if score else ("", "failed")))
        if score and score.against and score.against.kl is not None:
            row += (format_kl(score.against.kl), f"{score.against.top1_agreement:.1%}")
        rows.append(row + ("",) * (len(heading) - len(row)))
    return rows


def plotted_steps(checkpoints: Sequence[Checkpoint]) -> list[tuple[int, float | None]]:
    """Each checkpoint's step and loss."""
    return [(step, one.score.loss if one.score else None) for step, one in by_step(checkpoints)]


def by_step(checkpoints: Sequence[Checkpoint]) -> list[tuple[int, Checkpoint]]:
    """Return pairs of step and checkpoint. If fewer than two steps are known, number the checkpoints instead."""
    known = [(one.step, one) for one in checkpoints if one.step is not None]
    return sorted(known, key=lambda pair: pair[0]) if len(known) > 1 else list(enumerate(checkpoints, 1))


def describe_method(score: Score) -> str:
    what = "the text" if len(score.documents) == 1 else plural(len(score.documents), "record")
    windows = f"windows of up to {score.window:,} tokens, with a stride of {score.stride:,}"
    counted = " In a chat, only the assistant's tokens count." if any(one.is_chat for one in score.documents) else ""
    return f"Loss is in nats per token. The model read {what} in {windows}.{counted}"


def describe_divergence(score: Score) -> str:
    """Empty unless the score is compared with a side that read the same tokens."""
    if not score.against or score.against.kl is None:
        return ""
    other = score.against.score.label
    return (
        f"The likeliest token is the same at {score.against.top1_agreement:.1%} of the positions. "
        f"The KL divergence is {format_kl(score.against.kl)} nats per token. {describe_kl_method(other)}"
    )


def describe_kl_method(reference: str) -> str:
    return f"KL is a lower bound, taken over the top {KL_TOP_TOKENS} tokens of {reference}."


def format_kl(kl: float) -> str:
    return f"{kl:.4f}" if kl >= 0.001 else f"{kl:.2g}"


def _figures(score: Score) -> Row:
    perplexity = f"{score.perplexity:.2f}" if score.perplexity < 1000 else number(score.perplexity)
    return f"{score.tokens:,}", f"{score.loss:.4f}", perplexity, f"{score.bits_per_byte:.4f}"
