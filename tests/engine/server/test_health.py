"""Telling a busy rank from a frozen or stalled one. Time is counted in ticks, so no test waits."""

import socket

import pytest

from tpuchat.engine.server import health
from tpuchat.protocol.messages import Phase
from tpuchat.protocol.records import RankReading


def beat(*steps, **fields):
    host = socket.gethostname()
    return [RankReading(rank=n, host=host, pid=n, state="busy", steps=done, **fields) for n, done in enumerate(steps)]


def watching(uses_cpu):
    (watcher := health.Health(watch_cpu=lambda _: lambda: uses_cpu)).record_heartbeats(beat(0, 0))
    return watcher


def states_after(watcher, seconds, phase=Phase.IDLE, compiling=False, hearing=lambda _: None):
    for second in range(seconds):
        if readings := hearing(second):
            watcher.record_heartbeats(readings)
        result = watcher.tick(phase, compiling)
    return [reading.state for reading in result]


def test_a_compile_that_holds_the_gil_for_an_hour_is_neither_frozen_nor_stalled():
    watcher = watching(uses_cpu=True)
    assert states_after(watcher, 3600, Phase.PREFILL, compiling=True) == ["compiling", "busy"]
    assert not watcher.should_give_up


def test_a_silent_rank_zero_that_uses_no_cpu_is_frozen_and_the_ranks_that_speak_through_it_are_not_blamed():
    watcher = watching(uses_cpu=False)
    assert states_after(watcher, health.SILENT_SECONDS) == ["busy", "busy"]
    assert states_after(watcher, 1) == ["frozen", "busy"]
    assert states_after(watcher, 1, hearing=lambda _: beat(0, 0)) == ["busy", "busy"]


def test_another_rank_that_falls_silent_is_named():
    assert states_after(watching(uses_cpu=False), 12, hearing=lambda _: beat(0)) == ["busy", "frozen"]


@pytest.mark.parametrize("phase", Phase)
def test_only_a_reply_can_stall_and_the_rank_that_lags_is_named(phase):
    states = states_after(watching(uses_cpu=False), health.STALLED_SECONDS + 1, phase, hearing=lambda _: beat(5, 4))
    assert states == ["busy", "stalled" if phase in (Phase.PREFILL, Phase.DECODE) else "busy"]


def test_a_slow_reply_is_not_stalled_while_its_steps_end():
    states = states_after(watching(uses_cpu=False), 300, Phase.DECODE, hearing=lambda s: beat(s // 50, s // 50))
    assert states == ["busy", "busy"]


@pytest.mark.parametrize("uses_cpu", [False, True])
def test_a_stall_is_given_up_on_only_if_nothing_computes(uses_cpu):
    watcher = watching(uses_cpu)
    states_after(
        watcher, health.STALLED_SECONDS + health.GIVE_UP_SECONDS + 1, Phase.PREFILL, hearing=lambda _: beat(0, 0)
    )
    assert watcher.should_give_up is not uses_cpu
