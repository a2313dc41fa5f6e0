"""`tpuchat selftest`: that it passes on the simulator, and that each check can fail."""

import asyncio
import getpass
import os
import signal
import socket
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.support.driving import TPUCHAT, has_ended, refusal, tpuchat, tpuchat_json, wait_for
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Compile, Reply, Timings, TokenLogprobs
from tpuchat.selftest import checks, models, report, runner
from tpuchat.selftest.engines import Engines


def only(*names):
    return [f"--check={name}" for name in names]


@pytest.mark.slow
def test_it_passes_on_the_simulator_and_leaves_the_users_home_alone(tpu, home):
    # Other tests run groups there, and the simulator would take minutes over the wide model.
    names = ["chip", "tokens", "late_compiles", "cache_in_place", "compile_cache"]
    printed = tpuchat_json("selftest", *only(*names), env={"TPU_VISIBLE_DEVICES": "2,3"})
    assert [(check["name"], check["ok"]) for check in printed["checks"]] == [(name, True) for name in names]
    assert "opened only chip 2 of this host's 4 × TPU v5p. It offers 95.00 GiB" in printed["checks"][0]["detail"]
    assert (printed["host"]["accelerator"], printed["versions"]["torch_tpu"]) == ("4 × TPU v5p", "0.2.0")
    assert [file.name for file in home.rglob("*") if file.is_file()] == ["selftest.log"]


@pytest.mark.slow
def test_a_runtime_that_aborts_fails_the_check_and_the_report_names_nobody(tpu, home):
    library = home / getpass.getuser() / socket.gethostname() / "libtpu.so"
    done = tpuchat("selftest", *only("chip"), env={"TPU_LIBRARY_PATH": str(library)}, status=1)
    assert "✗ chip" in done.stdout
    assert "libtpu.so" in done.stdout
    assert [word for word in (getpass.getuser(), socket.gethostname(), str(home)) if word in done.stdout] == []


def test_a_dropped_connection_leaves_nothing_behind(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    with subprocess.Popen([*TPUCHAT, "selftest"], env=os.environ | {"TMPDIR": str(temporary)}) as selftest:
        [builder] = wait_for(lambda: psutil.Process(selftest.pid).children())
        selftest.send_signal(signal.SIGHUP)
    assert (selftest.returncode, list(temporary.glob("tpuchat-*")), has_ended(builder.pid)) == (130, [], True)


async def test_a_check_that_hangs_or_raises_fails_alone(monkeypatch):
    async def hangs(engines):
        engines.report("Compiling decode")
        await asyncio.Event().wait()

    async def fails(_):
        raise Failure("It is busy.", "Wait.")

    async def has_a_bug(_):
        raise KeyError("x")

    async def is_skipped(_):
        raise checks.Skipped("Skipped.")

    async def passes(_):
        return "Fine."

    monkeypatch.setattr(
        runner, "CHECKS", {check.__name__: check for check in (hangs, fails, has_a_bug, is_skipped, passes)}
    )
    results, before = [], dict(os.environ)
    await runner.run_checks(list(runner.CHECKS), EngineOptions(), 0.01, lambda _: None, results.append)
    assert [(one.ok, one.detail) for one in results] == [
        (False, "It did not finish in 0.01 s. The last activity was: Compiling decode."),
        (False, "It is busy."),
        (False, "KeyError: 'x'"),
        (True, "Skipped."),
        (True, "Fine."),
    ]
    assert [one.name for one in results if one.skipped] == ["is_skipped"]
    assert os.environ == before


class FaultyEngines(Engines):
    """Its engine compiles at every reply, never hits the cache, copies the KV cache and beats the roofline."""

    def __init__(self):
        self.loaded = SimpleNamespace(
            hardware=SimpleNamespace(bytes_per_second=1e12), bytes_read_by_a_step=lambda cached_tokens: 1e9
        )
        self.client = SimpleNamespace(state=SimpleNamespace(compiles=[]), ask=lambda *_: asyncio.sleep(0, False))
        self.compile()

    def compile(self):
        self.client.state.compiles.append(Compile(kind="decode", shape="1 × 64", reason="", seconds=1, cached=False))

    async def get(self, *_, **__):
        return self

    async def stop(self):
        pass

    async def reply(self, *_, **__):
        self.compile()
        return Reply(timings=Timings(decode_tokens_per_s=2000))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("late_compiles", "These compiled after the start: decode 1 × 64"),
        ("cache_in_place", "wrote a new copy"),
        ("compile_cache", "compiled these again: decode 1 × 64"),
        ("speed", "A token takes 0.50 ms.* at least 1.00 ms. That is 200% of the roofline, which is impossible"),
    ],
)
async def test_each_check_fails_on_its_fault(name, cause):
    with pytest.raises(Failure, match=cause):
        await checks.CHECKS[name](FaultyEngines())


def test_only_a_near_tie_may_change_a_token():
    def got(*tokens):
        return [TokenLogprobs(token_id, logprob, "", 0, []) for token_id, logprob in tokens]

    expected = models.GreedyReply([1], [{5: -1.0, 6: -1.02, 7: -2.0}, {8: -0.5}])
    assert expected.largest_error(got((5, -1.01), (8, -0.5))) == pytest.approx(0.01)
    assert expected.largest_error(got((6, -1.02), (9, -3))) == 0
    assert "Token 1 after a prompt of 1 is 7" in refusal(expected.largest_error, got((7, -2), (8, -0.5)))
    for logprob in (-0.6, float("nan")):
        assert "Token 2" in refusal(expected.largest_error, got((5, -1), (8, logprob)))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Rank 1 on t1v-n-7.c.lab.internal died, as did t1v-n-7.", "Rank 1 on <host> died, as did <host>."),
        ("Cannot write /home/ada/x/engine.log for ada_lab.", "Cannot write .../engine.log for <user>_lab."),
        ("open(/dev/vfio/0): busy at 10.128.0.7:8470", "open(/dev/vfio/0): busy at <address>:8470"),
        ("In use: chip 0 by pid 42 (python f(x).py\n --key=abc).", "In use: chip 0 by pid 42."),
        ("Bad header hf_abcdefghij in an adapter", "Bad header <secret> in an adapter"),
    ],
)
def test_what_identifies_a_host_or_user_is_removed(monkeypatch, message, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "t1v-n-7.c.lab.internal")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    assert report.anonymized(message) == expected
