"""Timing the real engine through its socket, and plain transformers in a process beside it."""

import asyncio
import os
import random
import secrets
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Self

import msgspec

from tpuchat import libtpu_env, logs, paths
from tpuchat.client.engine_client import EngineClient
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.options import EngineOptions, Sampling
from tpuchat.protocol.queries import Piece, Tokenize
from tpuchat.protocol.records import Loaded, Reply, Setup, Speed, Trial, Turn

_HOST_BOUND_SHARE = 0.7  # Fetching even a token that is ready takes time, so the host never seems fully busy.
# In random order, so that neither the cache nor drafting can help.
_WORDS = "river stone market window answer garden letter morning engine circle winter paper doctor music forest".split()  # noqa: SIM905


class TimedEngine:
    """A client of the real engine that asks for replies only to time or check them."""

    loaded: Loaded

    def __init__(self, on_activity: Callable[[str], None], on_notice: Callable[[str], None]) -> None:
        self.client = EngineClient(self._on_event)
        self._on_activity, self._on_notice = on_activity, on_notice
        self._ends: asyncio.Queue[m.Snapshot | m.Refused | None] = asyncio.Queue()

    @classmethod
    @asynccontextmanager
    async def running(
        cls,
        options: EngineOptions,
        on_activity: Callable[[str], None],
        on_notice: Callable[[str], None] = lambda _: None,
    ) -> AsyncIterator[Self]:
        engine = cls(on_activity, on_notice)
        await engine.client.start(options, keep_warm_s=0)
        try:
            engine.loaded = await engine.client.wait_until_loaded()
            yield engine
        finally:
            await engine.client.close(keep=False)

    async def reply(
        self, turns: list[Turn], sampling: Sampling, raw: bool = False, logprobs: int | None = None
    ) -> Reply:
        self.client.request(m.Generate(secrets.token_hex(8), turns, time.time(), sampling, raw, logprobs=logprobs))
        end = await self._ends.get()
        if isinstance(end, m.Snapshot):
            return end.reply
        raise Failure.of(end.problem if end else self.client.state.problem)  # type: ignore[arg-type]

    async def run(
        self, prompt_tokens: int, new_tokens: int, at_least: int | None = None, attempts: int = 8
    ) -> tuple[Trial, Speed]:
        """Time a reply to a new prompt. If it ends before `at_least` tokens, by default half, try another prompt."""
        for _ in range(attempts):
            words = " ".join(random.choices(_WORDS, k=prompt_tokens))
            pieces = await self.client.ask(Tokenize(words), list[Piece])
            turns = [Turn("user", "".join(piece.text for piece in pieces[:prompt_tokens]))]
            sampling = Sampling(temperature=0, repetition_penalty=1, max_new_tokens=new_tokens, drafting="off")
            reply = await self.reply(turns, sampling, raw=True)
            if len(reply.token_ids) >= (at_least or new_tokens / 2) and (decode := reply.timings.decode_tokens_per_s):
                prefill = (len(reply.prompt_token_ids) - reply.cached_tokens) / reply.timings.prefill_s
                host_s = reply.timings.host_s_per_token
                return Trial(reply.prompt_token_ids, new_tokens), Speed(prefill, decode, host_s_per_token=host_s)
        raise BadInput("The model keeps ending its reply before it can be timed.", "Give a smaller --new-tokens.")

    def _on_event(self, event: m.StateEvent | m.ReplyEvent | None) -> None:
        if isinstance(event, m.Refused) or (isinstance(event, m.Snapshot) and event.reply.finish_reason):
            self._ends.put_nowait(event)
        elif isinstance(event, m.Notice) and not event.routine:
            self._on_notice(event.text)
        elif self.client.state.problem:
            self._ends.put_nowait(None)
        elif not self.client.state.loaded:
            self._on_activity(self.client.state.activity)


class Baseline:
    """Another engine to compare with, in a process that answers each line of Trial with a line of Speed."""

    def __init__(self, child: asyncio.subprocess.Process) -> None:
        self._child = child

    @classmethod
    @asynccontextmanager
    async def running(cls, setup: Setup, module: str = "tpuchat.bench.baseline") -> AsyncIterator[Self]:
        pipe, argument = asyncio.subprocess.PIPE, msgspec.json.encode(setup).decode()
        settings = os.environ | ({} if setup.device == "tpu" else {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
        libtpu_env.use_own_libtpu(settings)
        with logs.open_to_append(paths.client_log_file()) as log:
            command = [sys.executable, "-P", "-m", module, argument]
            child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=log, env=settings)
        try:
            yield cls(child)
        finally:
            if child.returncode is None:
                child.kill()
            await child.wait()

    async def run(self, trial: Trial) -> Speed:
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(msgspec.json.encode(trial) + b"\n")
        async for line in self._child.stdout:
            if line.startswith(b"{"):  # A library may print as it is imported, before the child can redirect it.
                return msgspec.json.decode(line, type=Speed)
        raise Failure("Plain transformers failed on this model.", f"The traceback is in {paths.client_log_file()}")


class Result(msgspec.Struct, kw_only=True):
    setup: Setup
    prompt_tokens: int
    new_tokens: int
    rounds: int
    alternated: bool
    tpuchat: Speed  # Medians.
    transformers: Speed | None
    bandwidth_share: float | None
    host_ms_per_token: float | None  # None on a CPU, where the host is the device.
    device_ms_per_token: float | None  # None too if the host is the slower of the two, which hides the device's time.
    compile_s: float  # Of all shapes, on rank 0.
    compiles: int
    compiles_cached: int
    notices: list[str]


async def compare_with_transformers(
    options: EngineOptions, prompt_tokens: int, new_tokens: int, rounds: int, on_progress: Callable[[str, float], None]
) -> Result:
    """Time both sides. The first round of each only warms it up, and is left out."""
    ours: list[tuple[Trial, Speed]] = []
    theirs: list[Speed] = []

    def report(activity: str) -> None:
        on_progress(activity, (len(ours) + len(theirs)) / (2 * rounds + 2))

    async def our_round() -> None:
        report("Timing tpuchat")
        ours.append(await engine.run(prompt_tokens, new_tokens))

    async def their_round(baseline: Baseline) -> None:
        report("Timing plain transformers")
        theirs.append(await baseline.run(ours[len(theirs)][0]))

    async with TimedEngine.running(options, report) as engine:
        loaded = engine.loaded
        setup, plan = loaded.setup, loaded.plan
        if prompt_tokens + new_tokens >= setup.context:
            raise BadInput(f"The prompt and reply do not fit a context of {setup.context}.", "Give a larger --context.")
        comparable = setup.tp_size == 1 and not setup.adapter and not options.trust_remote_code
        # A TPU chip serves one process at a time.
        if alternated := comparable and setup.device != "tpu" and 2 * plan.needed_bytes < plan.memory_bytes:
            async with Baseline.running(setup) as baseline:
                for _ in range(1 + rounds):
                    await our_round()
                    await their_round(baseline)
        while len(ours) <= rounds:
            await our_round()
        compiles = [one for one in engine.client.state.compiles if one.rank == 0]
    if comparable and not alternated:
        async with Baseline.running(setup) as baseline:
            while len(theirs) <= rounds:
                await their_round(baseline)

    speed = median([speed for _, speed in ours[1:]])
    bandwidth = loaded.hardware.bytes_per_second or max((one.host_bytes_per_s or 0 for one in theirs), default=0)
    step_bytes = loaded.bytes_read_by_a_step(prompt_tokens + new_tokens / 2)
    host_ms, device_ms = split_token_time([speed for _, speed in ours[1:]])
    notices = [] if comparable else ["Plain transformers is timed only on one chip, with no adapter or remote code."]
    if comparable and setup.quantize:
        notices.append(f"Plain transformers is timed in {setup.dtype}, without {setup.quantize}.")
    return Result(
        setup=setup,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        rounds=rounds,
        alternated=alternated,
        tpuchat=speed,
        transformers=median(theirs[1:]) if theirs else None,
        bandwidth_share=step_bytes * speed.decode_tokens_per_s / bandwidth if bandwidth else None,
        host_ms_per_token=host_ms,
        device_ms_per_token=device_ms,
        compile_s=round(sum(one.seconds for one in compiles), 1),
        compiles=len(compiles),
        compiles_cached=sum(one.cached for one in compiles),
        notices=notices,
    )


def split_token_time(speeds: list[Speed]) -> tuple[float | None, float | None]:
    """The milliseconds that the host and the device each spend on a token.

    They work at the same time, so a token takes as long as the slower of them. If the host clearly had to wait, that
    is the device.
    """
    if not (host_seconds := [one.host_s_per_token for one in speeds if one.host_s_per_token is not None]):
        return None, None
    host_ms = 1000 * statistics.median(host_seconds)
    token_ms = 1000 / statistics.median(one.decode_tokens_per_s for one in speeds)
    return round(host_ms, 3), round(token_ms, 3) if host_ms < _HOST_BOUND_SHARE * token_ms else None


def median(speeds: list[Speed]) -> Speed:
    prefill, decode = zip(*((one.prefill_tokens_per_s, one.decode_tokens_per_s) for one in speeds), strict=True)
    return Speed(round(statistics.median(prefill), 1), round(statistics.median(decode), 1))
