"""A terminal chat and model explorer for TPU VMs. `tpuchat.connect()` gives scripts and notebooks the same engine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpuchat.api import BadInput, Failure, Model, Piece, Reply, Score, connect

__all__ = ["BadInput", "Failure", "Model", "Piece", "Reply", "Score", "connect"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Import the API on first use, since every command and every rank imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'tpuchat' has no attribute {name!r}")
    from tpuchat import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
