"""What a decoder hands to the engine's loop, whether it is the static one, generate() or beam search."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tpuchat.engine.generation.sampling import Sample
from tpuchat.protocol.messages import Progress


class PromptRead(NamedTuple):
    """How many of the prompt's tokens are in the cache. A decoder's first output is always one of these."""

    tokens: int


StepOutput = PromptRead | Sample | Progress


class LaunchedStep(NamedTuple):
    """A step of the model that has been started, and may still be running."""

    read: Callable[[], Iterable[StepOutput]]  # Waits for the step, and gives what it made.
    can_overlap: bool = False  # Whether the next step may be launched before this one is read.


Launches = Iterator[LaunchedStep]  # Asking for the next item launches the next step.


def finished_step(*outputs: StepOutput) -> LaunchedStep:
    """A step that had already run to its end when it was launched."""
    return LaunchedStep(lambda: outputs)
