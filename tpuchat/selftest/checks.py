"""The checks. Each returns a sentence on what it saw, or raises Failure."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from tpuchat import chips, reservation, text
from tpuchat.bench.timing import TimedEngine
from tpuchat.errors import Failure
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.queries import CheckCacheInPlace
from tpuchat.protocol.records import Reply, Turn
from tpuchat.selftest.engines import Engines
from tpuchat.selftest.models import Reference, text_of

_TIMED_LENGTHS = (3, 24, 240)
_LONG_ENOUGH_SECONDS = 1
_EXPECTED_SHARE = 0.5


class Skipped(Exception):
    """The check does not apply to this host."""


async def claims_a_chip(engines: Engines) -> str:
    engine = await engines.get()
    hardware, state = engine.loaded.hardware, engine.client.state
    if hardware.device != "tpu":
        return f"The engine started on {hardware.name}: {hardware.reason}."
    while not (state.problem or (state.ranks and state.ranks[0].cache_bytes)):  # Readings come once a second.
        await asyncio.sleep(0.1)
    if state.problem:
        raise Failure.of(state.problem)
    rank, nodes = state.ranks[0], chips.nodes_of(chips.on_the_bus())
    process = chips.describe_process(rank.pid)
    reserved = [index for index, node in nodes.items() if reservation.reserved_by(node) == process]
    opened = [index for index, node in nodes.items() if process in chips.holders({node})]
    if opened != reserved:
        raise Failure(f"The engine asked for chips {reserved}, and libtpu opened {opened}.")
    took = f"The engine opened only {chips.named(opened)} of this host's {len(nodes)} × {hardware.name}"
    if rank.total_bytes is None:
        return f"{took}. It does not report its memory."
    offers = f"{took}. It offers {rank.total_bytes / chips.GIB:.2f} GiB"
    if rank.total_bytes < (planned := engine.loaded.plan.memory_bytes):
        raise Failure(f"{offers}, but the planner counts on {planned / chips.GIB:.2f}.")
    return f"{offers}."


async def tokens_match_cpu_reference(engines: Engines) -> str:
    return await _compare_tokens(await engines.get(), await engines.build_model())


async def cache_is_updated_in_place(engines: Engines) -> str:
    engine = await engines.get()
    if not await engine.client.ask(CheckCacheInPlace(), bool):
        raise Failure("A decode step wrote a new copy of the KV cache.")
    return "A decode step reused the KV cache's memory."


async def nothing_compiles_late(engines: Engines) -> str:
    engine = await engines.get()
    at_start = len(engine.client.state.compiles)
    lengths = (1, 33, 200, 700)
    for length in lengths:
        sampling = Sampling(temperature=1 + length / 1000, top_k=length, top_p=0.9, max_new_tokens=16)
        await _complete(engine, [index % 50 for index in range(length)], sampling)  # Repeats make the engine draft.
    if late := engine.client.state.compiles[at_start:]:
        raise Failure(f"These compiled after the start: {', '.join(f'{one.kind} {one.shape}' for one in late)}.")
    return f"{len(lengths)} replies, of other lengths and sampling values, compiled nothing."


async def compiles_survive_a_restart(engines: Engines) -> str:
    cold = (await engines.get()).client.state.compiles
    await engines.stop()
    warm = (await engines.get()).client.state.compiles
    if not warm:
        raise Failure("Nothing was compiled.")
    if missed := [f"{one.kind} {one.shape}" for one in warm if not one.cached]:
        raise Failure(f"A second start compiled these again: {', '.join(missed)}.")
    cold_s, warm_s = (sum(one.seconds for one in compiles) for compiles in (cold, warm))
    return f"A second start loaded all {len(warm)} compiles from the cache, in {warm_s:.1f} s instead of {cold_s:.1f}."


async def a_group_works(engines: Engines) -> str:
    if (ranks := engines.asked_for.tp) == "auto":
        hardware = await engines.hardware()
        ranks = max(size for size in hardware.tp_sizes if size <= hardware.count)
    if ranks == 1:
        raise Skipped("Skipped, since the group would have one rank. --tp sets its size.")
    engine = await engines.get(tp=ranks)
    return f"On {ranks} ranks: {await _compare_tokens(engine, await engines.build_model())}"


async def speed_is_measured(engines: Engines) -> str:
    """There is no measurement from a real chip to compare with, so a slow result is reported but does not fail."""
    engine = await engines.get("wide")
    loaded, token_ms = engine.loaded, 1000 / await _tokens_per_second(engine)
    rated = loaded.hardware.bytes_per_second
    bandwidth = rated or (await engines.build_model("wide")).host_bytes_per_second or 0
    step_bytes = loaded.bytes_read_by_a_step(cached_tokens=0)  # The cache is under 1% of the weights.
    roofline_ms = 1000 * step_bytes / bandwidth
    share = roofline_ms / token_ms
    measured = (
        f"A token takes {token_ms:.2f} ms, and reading {text.size(step_bytes)} of weights takes at least "
        f"{roofline_ms:.2f} ms. That is {share:.0%} of the roofline"
    )
    if rated and share > 1.1:
        raise Failure(f"{measured}, which is impossible, so the timing or the chip's rating is wrong.")
    return f"{measured}{', which is lower than expected' if share < _EXPECTED_SHARE else ''}."


CHECKS: dict[str, Callable[[Engines], Awaitable[str]]] = {
    "chip": claims_a_chip,
    "tokens": tokens_match_cpu_reference,
    "late_compiles": nothing_compiles_late,
    "cache_in_place": cache_is_updated_in_place,
    "compile_cache": compiles_survive_a_restart,
    "group": a_group_works,
    "speed": speed_is_measured,
}


async def _compare_tokens(engine: TimedEngine, reference: Reference) -> str:
    if engine.loaded.loop != "static":
        raise Failure("The engine fell back to generate(). The notices say why.")
    errors = []
    for expected in reference.replies:
        reply = await _complete(
            engine, expected.prompt_ids, Sampling(temperature=0, max_new_tokens=len(expected.steps))
        )
        errors.append(expected.largest_error(reply.logprobs))
    return (
        f"{len(errors)} greedy replies in float32 match transformers on the CPU. Logprobs differ by at most "
        f"{max(errors):.0e}."
    )


async def _tokens_per_second(engine: TimedEngine) -> float:
    """Time ever longer replies, until one takes long enough to measure."""
    for length in _TIMED_LENGTHS:
        started = time.monotonic()
        reply = await _complete(engine, [1], Sampling(temperature=0, max_new_tokens=length, drafting="off"))
        if time.monotonic() - started > _LONG_ENOUGH_SECONDS:
            break
    assert reply.timings.decode_tokens_per_s
    return reply.timings.decode_tokens_per_s


async def _complete(engine: TimedEngine, prompt_ids: list[int], sampling: Sampling) -> Reply:
    return await engine.reply([Turn("user", text_of(prompt_ids))], sampling, raw=True, logprobs=0)
