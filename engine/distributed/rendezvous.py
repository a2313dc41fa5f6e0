"""How the hosts of a slice get ready together, through a TCP store on the first one. torchrun then uses that store.

The first host publishes what to launch, and every host downloads it. A download may take any time, so no clock runs on
it. Instead each worker host reports every second, and the first host gives up only on one that falls silent.
"""

import os
import threading
import time
from datetime import timedelta

import msgspec
from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from tpuchat.client.engine_state import describe_progress
from tpuchat.engine.distributed.launcher import LaunchSpec
from tpuchat.errors import Failure, summarize
from tpuchat.protocol import wire
from tpuchat.protocol.messages import Emit, Phase, Progress, StateEvent
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Problem

SILENT_SECONDS = 120
_VERSION_KEY, _SPEC_KEY, _START_KEY = "tpuchat/version", "tpuchat/launch-spec", "tpuchat/start"
_TIMEOUT = timedelta(seconds=20)
_POLL_SECONDS = 0.2
_REPORT_SECONDS = 1


class _Report(msgspec.Struct):
    """What a worker host says of itself."""

    count: int = 0  # It rises with each report, which shows that the host is alive.
    activity: str = "Joined"
    ready: bool = False
    problem: Problem | None = None


class Rendezvous:
    """The first host's side."""

    def __init__(self, hosts: list[str], options: EngineOptions, emit: Emit) -> None:
        self._hosts, self._options, self._emit = hosts, options, emit
        try:
            self._store = TCPStore(hosts[0], options.port, None, True, _TIMEOUT, False, multi_tenant=True)
        except RuntimeError as error:
            cause = f"Cannot open the slice's rendezvous at {hosts[0]}:{options.port}: {summarize(error, 160)}"
            raise Failure(cause, "Run tpuchat on the first host of the list, or give another --port.") from error
        self._store.set(_VERSION_KEY, wire.VERSION)

    def publish(self, spec: LaunchSpec) -> None:
        self._store.set(_SPEC_KEY, msgspec.json.encode(spec).decode())

    def wait_for_workers(self) -> None:
        """Wait until every worker host has joined and has the model, and then tell them all to start their ranks."""
        self._wait_for_joins()
        last_heard: dict[int, tuple[int, float]] = {}  # Each host's latest count, and when we first saw that.
        shown = None
        while waiting := {index: report for index, report in self._reports().items() if not report.ready}:
            for index, report in waiting.items():
                if report.problem:
                    raise Failure(f"On {self._name(index)}: {report.problem.cause}", report.problem.fix)
                if index not in last_heard or last_heard[index][0] != report.count:
                    last_heard[index] = report.count, time.monotonic()
                elif time.monotonic() - last_heard[index][1] > SILENT_SECONDS:
                    cause = f"{self._name(index)} has been silent for {SILENT_SECONDS} s."
                    raise Failure(cause, "Look at `tpuchat worker` there.")
            index, report = min(waiting.items())
            if (activity := f"Waiting for {self._name(index)}: {report.activity}") != shown:
                self._emit(Progress(Phase.DOWNLOADING, shown := activity))
            time.sleep(_POLL_SECONDS)
        self._store.set(_START_KEY, "")

    def _wait_for_joins(self) -> None:
        timeout, port = self._options.join_timeout, self._options.port
        deadline, everyone, shown = time.monotonic() + timeout, range(len(self._hosts)), None
        while len(joined := [0, *self._reports()]) < len(everyone):
            missing = ", ".join(self._name(index) for index in everyone if index not in joined)
            if time.monotonic() > deadline:
                cause = f"After {timeout} s, these hosts have not joined: {missing}."
                raise Failure(cause, f"Run `tpuchat worker` there, and check that they reach port {port}.")
            if missing != shown:
                activity = f"Waiting for {(shown := missing)}; joined: {', '.join(self._hosts[i] for i in joined)}"
                self._emit(Progress(Phase.STARTING, activity, len(joined), len(everyone)))
            time.sleep(_POLL_SECONDS)

    def _reports(self) -> dict[int, _Report]:
        joined = (index for index in range(1, len(self._hosts)) if self._store.check([_report_key(index)]))
        return {index: msgspec.json.decode(self._store.get(_report_key(index)), type=_Report) for index in joined}

    def _name(self, index: int) -> str:
        return f"{self._hosts[index]} (host {index})"


class WorkerRendezvous:
    """A worker host's side. Its methods raise DistError once the first host is gone."""

    def __init__(self, first_host: str, port: int, index: int) -> None:
        self._store = TCPStore(first_host, port, timeout=_TIMEOUT)
        if (theirs := self._store.get(_VERSION_KEY).decode()) != wire.VERSION:
            cause = f"{first_host} runs tpuchat {theirs}, and this is {wire.VERSION}."
            raise Failure(cause, "Install the same on all.")
        self._key, self._report, self._lock = _report_key(index), _Report(), threading.Lock()
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def wait_for_spec(self) -> LaunchSpec:
        return msgspec.json.decode(self._wait_for(_SPEC_KEY), type=LaunchSpec)

    def note(self, event: StateEvent) -> None:
        if isinstance(event, Progress):
            self._report.activity = describe_progress(event)

    def report_failure(self, problem: Problem) -> None:
        self._report.problem = problem
        self._send_report()

    def wait_for_start(self) -> None:
        self._report.ready = True
        self._send_report()
        self._wait_for(_START_KEY)

    def _wait_for(self, key: str) -> bytes:
        while not self._store.check([key]):
            time.sleep(_POLL_SECONDS)
        return bytes(self._store.get(key))

    def _send_report(self) -> None:
        with self._lock:
            self._report.count += 1
            self._store.set(self._key, msgspec.json.encode(self._report).decode())

    def _keep_reporting(self) -> None:
        try:
            while not (self._report.ready or self._report.problem):
                self._send_report()
                time.sleep(_REPORT_SECONDS)
        except DistError:
            os._exit(0)  # The chat has ended, so the download that the main thread is in has no use.


def _report_key(host_index: int) -> str:
    return f"tpuchat/report/{host_index}"
