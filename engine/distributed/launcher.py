"""Running torchrun's agent in this process, for one host or for each host of a slice."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import msgspec
import psutil
import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tpuchat import paths
from tpuchat.client.process import exit_problem
from tpuchat.engine.backends.autoload import load_backend_only_for
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.distributed.control_group import STORE_VARIABLE
from tpuchat.engine.server.server import Server
from tpuchat.errors import Failure, summarize
from tpuchat.protocol import wire
from tpuchat.protocol.messages import Progress
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Hardware, Problem

LAUNCH_SPEC_VARIABLE = "TPUCHAT_LAUNCH_SPEC"
LAUNCH_SPEC_KEY = "tpuchat/launch-spec"
VERSION_KEY = "tpuchat/version"
_PARENT_VARIABLE = "TPUCHAT_PARENT"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.2


class LaunchSpec(msgspec.Struct, frozen=True):
    """What rank 0's host has decided to launch. Every rank on every host gets the same one."""

    options: EngineOptions  # As the client gave them.
    pinned: EngineOptions  # With the commit and the number of ranks filled in.
    hardware: Hardware
    ranks: int
    hosts: list[str] = []


def joined_key(host_index: int) -> str:
    return f"tpuchat/joined/{host_index}"


class Rendezvous:
    """The TCP store at which the hosts of a slice report to the first one. torchrun then uses the same store."""

    def __init__(self, hosts: list[str], options: EngineOptions, server: Server) -> None:
        self.hosts, self._options, self._server = hosts, options, server
        try:
            self._store = TCPStore(hosts[0], options.port, None, True, timedelta(seconds=20), False, multi_tenant=True)
        except RuntimeError as error:
            cause = f"Cannot open the slice's rendezvous at {hosts[0]}:{options.port}: {summarize(error, 160)}"
            raise Failure(cause, "Run tpuchat on the first host of the list, or give another --port.") from error
        self._store.set(VERSION_KEY, wire.VERSION)

    def wait_for_all(self, spec: LaunchSpec) -> None:
        deadline = time.monotonic() + self._options.join_timeout
        shown = None
        while missing := [f"{name} (host {index})" for index, name in enumerate(self.hosts) if not self._has(index)]:
            if time.monotonic() > deadline:
                cause = f"After {self._options.join_timeout} s, these hosts have not joined: {', '.join(missing)}."
                raise Failure(
                    cause, f"Run `tpuchat worker` there, and check that they reach port {self._options.port}."
                )
            if missing != shown:
                here = ", ".join(name for index, name in enumerate(self.hosts) if self._has(index))
                activity = f"Waiting for {', '.join(shown := missing)}; joined: {here}"
                self._server.emit(Progress(activity, len(self.hosts) - len(missing), len(self.hosts)))
            time.sleep(_POLL_SECONDS)
        self._server.emit(Progress(f"All {len(self.hosts)} hosts have joined; starting {spec.ranks} ranks"))
        self._store.set(LAUNCH_SPEC_KEY, msgspec.json.encode(spec).decode())

    def _has(self, host_index: int) -> bool:
        return host_index == 0 or bool(self._store.check([joined_key(host_index)]))


def start_group(server: Server, spec: LaunchSpec, rendezvous: Rendezvous | None) -> NoReturn:
    if rendezvous:
        spec = msgspec.structs.replace(spec, hosts=rendezvous.hosts)
        rendezvous.wait_for_all(spec)
    server.exit(run_agent(spec, host_index=0), status=1)


def run_agent(spec: LaunchSpec, host_index: int) -> Problem:
    """Run this host's ranks until the group ends, and say why it did."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    local_ranks = spec.ranks // max(len(spec.hosts), 1)
    os.environ[LAUNCH_SPEC_VARIABLE] = msgspec.json.encode(spec).decode()
    os.environ[_PARENT_VARIABLE] = str(os.getpid())
    os.environ["PYTHONSAFEPATH"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // local_ranks, 1)))
    backend_for(spec.hardware).prepare_launch(spec.hosts, host_index, local_ranks)
    load_backend_only_for(spec.hardware.device)
    flags = _across_hosts(spec, host_index) if spec.hosts else on_loopback()
    logs = f"--log-dir={paths.scratch_folder() / 'torchrun'}"
    threading.Thread(target=_end_remaining_ranks, daemon=True).start()
    try:
        run.main([*flags, logs, f"--nproc-per-node={local_ranks}", "--module", "tpuchat.engine.distributed.worker"])
    except ChildFailedError as error:
        # torchrun lists the ranks that it ended itself too.
        rank, failure = min(error.failures.items(), key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[0]))
        return exit_problem(f"Rank {rank} on {socket.gethostname()}", failure.exitcode)
    except SignalException as error:
        return exit_problem("torchrun", -error.sigval)
    return Problem("The group has ended.")


def die_with_parent() -> None:
    """Make this rank die when torchrun does. torchrun gives each rank a session of its own, so it would live on."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[_PARENT_VARIABLE]):  # It died while we were importing.
        os._exit(1)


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
