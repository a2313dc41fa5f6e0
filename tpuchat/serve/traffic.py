"""The record of the endpoint's latest requests, which the app shows and `tpuchat serve` prints."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tpuchat.serve.errors import ApiError

State = Literal["waiting", "running", "done", "refused", "failed", "cancelled"]
_KEPT = 200


@dataclass(eq=False)
class RequestRecord:
    path: str
    received_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    state: State = "waiting"
    preview: str = ""  # Some of the prompt. It is shown in the app, and never printed.
    is_streaming: bool = False  # Whether its status has been sent.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tokens_per_s: float | None = None
    remark: str = ""  # The error, or the reply's notices.

    @property
    def seconds(self) -> float:
        return (self.ended_at or time.time()) - self.received_at

    def set_error(self, error: ApiError) -> None:
        self.state = "failed" if error.is_server_error else "refused"
        self.remark = error.message


class Traffic:
    def __init__(self, on_end: Callable[[RequestRecord], None]) -> None:
        self.open: list[RequestRecord] = []  # Oldest first, as is `ended`.
        self.ended = deque[RequestRecord](maxlen=_KEPT)
        self.answered = self.not_answered = 0
        self._on_end = on_end

    def begin(self, path: str) -> RequestRecord:
        self.open.append(record := RequestRecord(path))
        return record

    def end(self, record: RequestRecord) -> None:
        """A request that has no outcome yet was cancelled by its client."""
        record.ended_at = time.time()
        if record.state in ("waiting", "running"):
            record.state = "cancelled"
        if record.state == "done":
            self.answered += 1
        else:
            self.not_answered += 1
        self.open.remove(record)
        self.ended.append(record)
        self._on_end(record)
