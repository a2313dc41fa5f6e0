"""Puts probabilities into words, and sorts them into the bands of the heat map."""

import math
from typing import NamedTuple

from tpuchat.protocol.records import Alternative, TokenLogprobs

UNCERTAIN_BELOW = math.log(0.5)


class Shade(NamedTuple):
    """How one kind of token is drawn, and what the legend calls it."""

    label: str
    tinted: str  # The style where the terminal can blend colours.
    untinted: str  # The style with 16 colours or none. Its bold, italic or underline alone must tell the kinds apart.
    ink: str = "$text-primary"  # The colour of this kind's bars.
    in_256: tuple[str, str] | None = None  # The style with 256 colours, on dark and on light. By default, `untinted`.


BANDS = (
    Shade("90%+", "on $success 11%", "", "$text-success", ("on #005f00", "on #d7ffd7")),
    Shade(
        "50–90%",
        "$text-secondary on $secondary 14%",
        "italic $text-secondary",
        "$text-secondary",
        ("on #005f87", "on #afd7ff"),
    ),
    Shade(
        "10–50%",
        "$text-warning on $warning 16%",
        "underline $text-warning",
        "$text-warning",
        ("#ffffff on #875f00", "on #ffff87"),
    ),
    Shade(
        "under 10%",
        "bold on $error 46%",
        "bold underline $text-error",
        "$text-error",
        ("bold on #af0000", "bold on #ffafaf"),
    ),
)
_BAND_FLOORS = (math.log(0.9), UNCERTAIN_BELOW, math.log(0.1))


def band(logprob: float) -> Shade:
    return BANDS[sum(logprob < floor for floor in _BAND_FLOORS)]


def percent(logprob: float) -> str:
    """Format a probability in at most six characters. A softmax gives neither 0% nor 100%, so nor does this."""
    value = 100 * math.exp(logprob)
    if value > 99.9:
        return ">99.9%"
    if value < 0.01:
        return "<0.01%"
    return f"{value:.1f}%" if value >= 1 else f"{value:.2f}%"


def percent_below(logprob: float) -> str:
    """Format an upper bound on a probability. It is rounded up, so that it stays true."""
    value = 100 * math.exp(logprob)
    if value >= 1:
        return f"<{(math.floor(value * 10) + 1) / 10:.1f}%"
    return f"<{(math.floor(value * 100) + 1) / 100:.2f}%"


def candidates(token: TokenLogprobs) -> list[Alternative]:
    """Return the most likely tokens at a position, followed by the chosen token if it is not one of them."""
    if any(alternative.id == token.id for alternative in token.top):
        return token.top
    return [*token.top, Alternative(token.id, token.logprob, token.text)]
