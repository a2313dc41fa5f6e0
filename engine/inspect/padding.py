"""The few lengths that a pass over any text is padded to, where each new length would compile."""

from tpuchat.engine.backends.base import Backend

_SHORTEST = 128


def padded_length(backend: Backend, tokens: int, longest: int) -> int:
    """Round up to a power of two, or to `longest` if that is less."""
    if not backend.compiles_eager_ops:
        return tokens
    return max(tokens, min(longest, max(_SHORTEST, 1 << (tokens - 1).bit_length())))
