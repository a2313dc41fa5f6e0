"""Running torchrun's agent in this process, for one host or for each host of a slice."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Self

import msgspec
import psutil
import torch
from msgspec.structs import replace

from tpuchat import exits, paths, tcmalloc
from tpuchat.engine import hash_seed, lifetime
from tpuchat.engine.backends.autoload import load_backend_only_for
from tpuchat.engine.backends.libtpu_flags import set_libtpu_flags
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.distributed.control_group import STORE_VARIABLE
from tpuchat.engine.failures import LOST_PEER_STATUS
from tpuchat.engine.loading.load_plan import LoadPlan, prepare
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Hardware, Problem

LAUNCH_SPEC_VARIABLE = "TPUCHAT_LAUNCH_SPEC"


class LaunchSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What the first host has decided to launch. Every rank on every host gets the same one."""

    options: EngineOptions  # As the client gave them.
    pinned: EngineOptions  # With the base model, its commit and the number of ranks filled in.
    adapter_commit: str | None
    hardware: Hardware
    ranks: int
    hosts: list[str]  # Empty unless this is a slice.

    @classmethod
    def of(cls, plan: LoadPlan, hosts: list[str]) -> Self:
        source, adapter, ranks = plan.source, plan.adapter, plan.plan.tp_size
        adapter_name, adapter_commit = (adapter.name, adapter.commit) if adapter else (None, None)
        return cls(
            options=plan.options,
            pinned=replace(plan.options, model=source.name, revision=source.commit, adapter=adapter_name, tp=ranks),
            adapter_commit=adapter_commit,
            hardware=plan.hardware,
            ranks=ranks,
            hosts=hosts,
        )

    @property
    def local_ranks(self) -> int:
        return self.ranks // max(len(self.hosts), 1)

    def load_plan(self) -> LoadPlan:
        """The first host's plan, with the same commits of the model and the adapter, as this host finds their files."""
        return prepare(self.pinned, self.hardware, self.adapter_commit)


def run_agent(spec: LaunchSpec, host_index: int) -> Problem | None:
    """Run this host's ranks until the group ends. Return the cause, or None if that was on another host."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    local_ranks = spec.local_ranks
    os.environ[LAUNCH_SPEC_VARIABLE] = msgspec.json.encode(spec).decode()
    os.environ[lifetime.PARENT_VARIABLE] = str(os.getpid())
    os.environ["PYTHONSAFEPATH"] = "1"
    os.environ[hash_seed.VARIABLE] = hash_seed.VALUE  # Only the first host of a slice inherits it from the front.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // local_ranks, 1)))
    backend_for(spec.hardware).prepare_launch(spec.hosts, host_index, local_ranks)
    load_backend_only_for(spec.hardware.device)
    set_libtpu_flags(spec.options)  # The other hosts of a slice learn the options only now.
    os.environb.update(tcmalloc.preloaded(dict(os.environb)))  # A worker host has no front to do this.
    flags = _across_hosts(spec, host_index) if spec.hosts else on_loopback()
    logs = f"--log-dir={paths.scratch_folder() / 'torchrun'}"
    threading.Thread(target=_end_remaining_ranks, daemon=True).start()
    try:
        run.main([*flags, logs, f"--nproc-per-node={local_ranks}", "--module", lifetime.ENTRY_MODULE])
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in sorted(error.failures.items())}
        # torchrun also lists the ranks that it ended itself, and those that only lost their peers.
        causes = [rank for rank, status in statuses.items() if status not in (-signal.SIGTERM, LOST_PEER_STATUS)]
        if causes or LOST_PEER_STATUS not in statuses.values():
            rank = min(causes or statuses)
            return exits.read_reason() or exits.explain(f"Rank {rank} on {socket.gethostname()}", statuses[rank])
    except SignalException as error:
        return exits.explain("torchrun", -error.sigval)
    return exits.read_reason()


def _end_remaining_ranks() -> None:
    """Once one rank is gone, end the others, frozen ones too. torchrun would let those hold their chips for 30 s."""
    ranks: set[psutil.Process] = set()
    while ranks <= (alive := set(psutil.Process().children())):
        ranks = alive
        time.sleep(1)
    time.sleep(1)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.terminate()
            rank.resume()


def on_loopback() -> list[str]:
    """The flags for a group on one host. It meets through a file, since torchrun's store listens on every interface."""
    folder = paths.scratch_folder()
    os.environ[STORE_VARIABLE] = str(folder / "group")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    return [
        "--nnodes=1",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder / 'rendezvous'}",
        "--rdzv-id=tpuchat",
        "--local-addr=127.0.0.1",
    ]


def _across_hosts(spec: LaunchSpec, host_index: int) -> list[str]:
    return [
        f"--nnodes={len(spec.hosts)}",
        f"--node-rank={host_index}",
        f"--master-addr={spec.hosts[0]}",
        f"--master-port={spec.options.port}",
    ]
