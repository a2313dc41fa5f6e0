"""The public Python API. Its names are imported from `tpuchat`."""

from tpuchat.api.model import Model, Piece, Score, connect
from tpuchat.errors import BadInput, Failure
from tpuchat.session.results import Reply

__all__ = ["BadInput", "Failure", "Model", "Piece", "Reply", "Score", "connect"]
