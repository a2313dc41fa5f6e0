"""The shapes that a model is compiled for, and the order in which they are compiled."""

from typing import NamedTuple

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Shape

_FIRST_SPAN = 4096  # A new chat starts with programs of about this span, so a longer context does not slow it down.


class Shapes(NamedTuple):
    essential: list[Shape]  # No reply can run without these. Empty on a CPU or GPU, which can reply eagerly.
    optional: list[Shape]  # These make replies faster, or serve longer chats. The most useful come first.


def prefill_chunks(backend: Backend, context: int) -> list[int]:
    """The sizes that prefill is compiled for. At most half of the context, which leaves room to check them."""
    return sorted({min(chunk, context // 2) for chunk in backend.prefill_chunks})


def declare_shapes(backend: Backend, context: int, draft_tokens: int, reads_chunks: bool = True) -> Shapes:
    every_span = backend.spans(context)
    first_span = min(span for span in every_span if span >= min(_FIRST_SPAN, context))
    # Steps that run only now and then get just these two spans, since each span is another program.
    two_spans = [first_span, context]
    chunks = prefill_chunks(backend, context) if reads_chunks else []

    def minimum_for(span: int) -> list[Shape]:
        return [*(Shape("prefill", chunk, span) for chunk in chunks[:1]), Shape("decode", 1, span)]

    shapes = [*minimum_for(first_span), *minimum_for(context)]
    shapes += [Shape("decode", 1, span) for span in every_span]
    shapes += [Shape("prefill", chunk, span) for chunk in chunks[1:] for span in (first_span, *every_span)]
    shapes += [Shape("verify", 1 + draft_tokens, span) for span in two_spans if draft_tokens]
    essential = minimum_for(first_span) if backend.compiles_eager_ops else []
    return Shapes(essential, optional=[shape for shape in dict.fromkeys(shapes) if shape not in essential])
