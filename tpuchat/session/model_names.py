"""Short names for models and adapters, which still tell two of them apart."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property

from tpuchat.errors import Failure
from tpuchat.protocol.records import Setup

# Training scripts give these names to their folders, so they say nothing without the folder above.
_GENERIC = re.compile(r"(checkpoint|ckpt|step|global_step|epoch)[-_]?\d+|final|best|last|latest")


class ModelNames:
    """Shortens a Hub id or a path to as few of its last parts as no other known model ends in."""

    def __init__(self, used_before: Callable[[], Iterable[str]]) -> None:
        """`used_before` gives the models of the saved chats. It is not called until a name is needed."""
        self._used_before = used_before

    def short(self, model: str | None) -> str:
        """Return a name such as `Qwen3-8B` or `run-a/checkpoint-20`. From now on the model counts as known."""
        if not model:
            return ""
        self._known.add(model)
        parts = model.split("/")
        length = 2 if _GENERIC.fullmatch(parts[-1]) else 1
        others = [other.split("/") for other in self._known if other != model and other.endswith(parts[-1])]
        while length < len(parts) and any(other[-length:] == parts[-length:] for other in others):
            length += 1
        return "/".join(parts[-length:])

    def with_adapter(self, setup: Setup) -> str:
        """Name the base model, and after it the adapter if there is one."""
        return " + ".join(self.short(name) for name in (setup.model, setup.adapter) if name)

    @cached_property
    def _known(self) -> set[str]:
        with suppress(Failure):  # A history that cannot be read is reported where it is opened.
            return set(self._used_before())
        return set()
