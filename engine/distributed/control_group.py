"""The small messages that the ranks of a group send each other over gloo. A single process is a group of one."""

import hashlib
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_Value = TypeVar("_Value")
FOREVER = timedelta(days=365)  # An idle rank waits inside a collective.
STORE_VARIABLE = "TPUCHAT_GROUP_STORE"


class ControlGroup:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.steps = 0  # Steps of the model so far. If the group hangs, the rank with the fewest is the cause.
        self._control: Any = None
        self._heartbeats: Any = None

    @classmethod
    def join(cls, backend: str) -> Self:
        """Join the ranks that torchrun started, through a file on one host or through its store on several."""
        group = cls()
        group.rank, group.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        init_method = f"file://{os.environ[STORE_VARIABLE]}" if STORE_VARIABLE in os.environ else "env://"
        dist.init_process_group(backend, init_method, timedelta(hours=2), group.size, group.rank)
        # Both use gloo, since on tpu_dist each new size of message would compile. Heartbeats need a group of their
        # own, because another thread sends them.
        group._control, group._heartbeats = (dist.new_group(backend="gloo", timeout=FOREVER) for _ in range(2))
        return group

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: _Value | None, kind: Any) -> _Value:
        """Return rank 0's `value`, which has the type `kind`, on every rank. The other ranks pass None."""
        if self.size == 1 and value is not None:
            return value
        data = msgspec.msgpack.encode(value)
        length = torch.tensor([len(data)])
        dist.broadcast(length, 0, self._control)
        tensor = _tensor(data if self.is_rank_zero else bytes(int(length)))
        dist.broadcast(tensor, 0, self._control)
        shared: _Value = msgspec.msgpack.decode(tensor.numpy().tobytes(), type=kind)
        return shared

    def gather(self, numbers: list[float]) -> list[list[float]]:
        """Return every rank's numbers, in rank order, on every rank."""
        return self.start_gather(numbers, torch.float64)()

    def start_gather(self, numbers: list[Any], dtype: torch.dtype = torch.long) -> Callable[[], list[list[Any]]]:
        """Send this rank's numbers without waiting. Returns a function that waits for those of every rank."""
        if self.size == 1:
            return lambda: [numbers]
        everyone = torch.empty(self.size, len(numbers), dtype=dtype)
        work = dist.all_gather(list(everyone), torch.tensor(numbers, dtype=dtype), self._control, async_op=True)

        def wait() -> list[list[Any]]:
            work.wait()
            return everyone.tolist()

        return wait

    def concatenate(self, own: torch.Tensor) -> torch.Tensor:
        """Join every rank's tensor along the first axis, on every rank. They are on the host, and of one shape."""
        if self.size == 1:
            return own
        everyone = own.new_empty(self.size, *own.shape)
        dist.all_gather(list(everyone), own.contiguous(), self._control)
        return everyone.flatten(0, 1)

    def all_true(self, vote: bool) -> bool:
        return all(its_vote for (its_vote,) in self.gather([vote]))

    def all_equal(self, text: str) -> bool:
        digests = self.gather(list(hashlib.sha256(text.encode()).digest()))
        return all(digest == digests[0] for digest in digests)

    def new_cpu_mesh(self) -> DeviceMesh:
        """All ranks as a mesh for tensors on their CPUs. Its collectives time out if a rank has given up on them."""
        return DeviceMesh.from_group(
            dist.new_group(backend="gloo", timeout=timedelta(minutes=2)), "cpu", mesh_dim_names=("tp",)
        )

    def send_heartbeat(self, data: bytes) -> None:
        dist.send(torch.tensor([len(data)]), 0, self._heartbeats)
        dist.send(_tensor(data), 0, self._heartbeats)

    def receive_heartbeat(self, rank: int) -> bytes:
        length = torch.tensor([0])
        dist.recv(length, rank, self._heartbeats)
        tensor = _tensor(bytes(int(length)))
        dist.recv(tensor, rank, self._heartbeats)
        return tensor.numpy().tobytes()


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
