"""How rank 0 tells the other ranks what to do. A single process is a group of one."""

import os
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec
import torch
import torch.distributed as dist

_Value = TypeVar("_Value")
FOREVER = timedelta(days=365)  # An idle rank waits inside a collective.
STORE_VARIABLE = "TPUCHAT_GROUP_STORE"


class ControlGroup:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.steps = 0  # Decisions shared so far. The rank that lags is the one that hangs.
        self._control: Any = None
        self._reports: Any = None

    @classmethod
    def join(cls, backend: str) -> Self:
        """Meet the ranks that torchrun started: through a file on one host, through its store on several."""
        group = cls()
        group.rank, group.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if backend == "nccl":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        meeting = f"file://{os.environ[STORE_VARIABLE]}" if STORE_VARIABLE in os.environ else "env://"
        dist.init_process_group(backend, meeting, timedelta(hours=2), group.size, group.rank)
        # On tpu_dist each new message size would compile. Reports have a group of their own, since threads send them.
        group._control, group._reports = (dist.new_group(backend="gloo", timeout=FOREVER) for _ in range(2))
        return group

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share_number(self, number: int) -> int:
        """Rank 0's number, on every rank."""
        self.steps += 1
        if self.size == 1:
            return number
        tensor = torch.tensor([number])
        dist.broadcast(tensor, 0, self._control)
        return int(tensor)

    def share(self, value: _Value | None, kind: Any) -> _Value:
        """Rank 0's value, on every rank. The others pass None."""
        if self.size == 1 and value is not None:
            return value
        data = msgspec.msgpack.encode(value)
        length = self.share_number(len(data))
        tensor = _tensor(data if self.is_leader else bytes(length))
        dist.broadcast(tensor, 0, self._control)
        shared: _Value = msgspec.msgpack.decode(tensor.numpy().tobytes(), type=kind)
        return shared

    def gather(self, numbers: list[float]) -> list[list[float]]:
        """Every rank's numbers, in rank order, on every rank."""
        if self.size == 1:
            return [numbers]
        mine = torch.tensor(numbers, dtype=torch.float64)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, self._control)
        return [tensor.tolist() for tensor in everyone]

    def agree(self, verdict: bool) -> bool:
        return all(vote for (vote,) in self.gather([verdict]))

    def send_report(self, data: bytes) -> None:
        dist.send(torch.tensor([len(data)]), 0, self._reports)
        dist.send(_tensor(data), 0, self._reports)

    def receive_report(self, rank: int) -> bytes:
        length = torch.tensor([0])
        dist.recv(length, rank, self._reports)
        tensor = _tensor(bytes(int(length)))
        dist.recv(tensor, rank, self._reports)
        return tensor.numpy().tobytes()


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
