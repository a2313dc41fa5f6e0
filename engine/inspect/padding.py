"""Pads a text to one of a few lengths, on devices that would compile again for each new length."""

from tpuchat.engine.runtime.warmup import Warmup

_SHORTEST = 128


def is_padded(warmup: Warmup) -> bool:
    """Whether to pad. It is safe only for a model that the static loop serves, which is known to ignore padding."""
    return warmup.runner is not None and warmup.runner.backend.compiles_eager_ops


def padded_length(warmup: Warmup, tokens: int, longest: int | None = None) -> int:
    """Round up to a power of two, but not past `longest`, which defaults to the context."""
    if not (warmup.runner and is_padded(warmup)):
        return tokens
    power_of_two = max(_SHORTEST, 1 << (tokens - 1).bit_length())
    return max(tokens, min(power_of_two, longest or warmup.runner.context))
