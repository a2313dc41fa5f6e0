"""Cutting a document into the windows that the model reads, so that each token is predicted exactly once."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpuchat.errors import BadInput
from tpuchat.protocol.queries import Window

DEFAULT_WINDOW = 2048
SHORTEST_WINDOW = 4


class Windowing(NamedTuple):
    """None leaves a size to its default: 2,048 tokens or the context, and windows that do not overlap."""

    window: int | None = None  # The most tokens that the model reads at once.
    stride: int | None = None  # How many new tokens each window after the first has.

    def check(self) -> None:
        """Raise BadInput for sizes that would suit no model."""
        window = DEFAULT_WINDOW if self.window is None else self.window
        if window < SHORTEST_WINDOW:
            raise BadInput(f"A window of {window} is too short.", f"Give at least {SHORTEST_WINDOW} tokens.")
        if self.stride is not None and self.stride < 1:
            raise BadInput(f"A stride of {self.stride} would never reach the end.", "Give at least 1 token.")
        if self.stride and self.stride > window:
            cause = f"A stride of {self.stride:,} would skip tokens, since the window has {window:,}."
            raise BadInput(cause, "Give a stride that is no longer than the window.")

    def within(self, context: int) -> tuple[int, int]:
        """Return the window and the stride for a model with this context."""
        window = self.window or min(context, DEFAULT_WINDOW)
        if window > context:
            cause = f"The window of {window:,} tokens is longer than the context of {context:,}."
            raise BadInput(cause, "Give a shorter window, or raise the context with --context N or /set context N.")
        Windowing(window, self.stride).check()
        return window, self.stride or window


def cut(ids: Sequence[int], scored: Sequence[int], window: int, stride: int, repeat_bos: bool) -> Iterator[Window]:
    """Yield windows that predict the tokens at the positions `scored`, in order.

    A window keeps at least one earlier token to predict from, so a stride as long as the window is one token shorter
    in effect. With `repeat_bos`, every window begins with the document's first token, which some models need.
    """
    done, end = 0, min(window, len(ids))
    while done < len(scored):
        start = max(end - window, 0)
        if targets := scored[done : bisect_left(scored, end)]:
            tokens = list(ids[start : targets[-1] + 1])
            if repeat_bos:
                tokens[0] = ids[0]
            yield Window(tokens, [position - start for position in targets])
        done += len(targets)
        end += min(stride, window - 1 - repeat_bos)
