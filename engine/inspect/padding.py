"""The few lengths that a pass over any text is padded to, where each new length would compile."""

from tpuchat.engine.runtime.warmup import Warmup

_SHORTEST = 128


def is_padded(warmup: Warmup) -> bool:
    """Only a model that the static loop serves has been seen to ignore the tokens after the last real one."""
    return warmup.runner is not None and warmup.runner.backend.compiles_eager_ops


def padded_length(warmup: Warmup, tokens: int, longest: int | None = None) -> int:
    """Round up to a power of two, or to `longest` if that is less. It is the context unless it is given."""
    if not (warmup.runner and is_padded(warmup)):
        return tokens
    return max(tokens, min(longest or warmup.runner.context, max(_SHORTEST, 1 << (tokens - 1).bit_length())))
