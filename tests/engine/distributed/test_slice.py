"""Two hosts on one machine: the chat on 127.0.0.1, and `tpuchat worker` with a home of its own as 127.0.0.2."""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.driving import PATIENCE, TPUCHAT, chatting, tpuchat, wait_for
from tests.support.hub import COMMIT
from tests.support.loading import prepare
from tpuchat.engine.distributed.launcher import LaunchSpec

slow = pytest.mark.slow
HOSTS = "127.0.0.1,127.0.0.2"


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def worker_host(folder, port):
    own = {"TPUCHAT_HOME": str(folder / "far"), "HF_HUB_CACHE": str(folder / "far-hub")}
    env = os.environ | own | {"TPU_WORKER_HOSTNAMES": HOSTS, "TPU_WORKER_ID": "1"}
    command = [*TPUCHAT, "worker", "--port", str(port), "--wait", "1"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as worker:
        try:
            yield worker
        finally:
            worker.send_signal(signal.SIGINT)


@slow
async def test_both_hosts_download_at_once_and_the_worker_takes_its_settings_from_the_first(saved, tmp_path, port, hub):
    hub.add("team/model", saved("glm4"))
    hub.stall_after = 100_000
    size = Path(saved("glm4"), "model.safetensors").stat().st_size
    async with chatting(model="team/model", hosts=HOSTS, port=port, max_new_tokens=6) as chat:
        await chat.until(lambda: chat.engine.activity.startswith("Downloading"))
        with worker_host(tmp_path, port) as worker:
            await asyncio.to_thread(wait_for, lambda: hub.served.count(("model.safetensors", 0, size)) == 2)
            hub.resume.set()
            reply = await chat.say("w9 w10")
            await chat.client.close(keep=False)
            assert await asyncio.to_thread(worker.wait, PATIENCE) == 0
    assert reply.setup.tp_size == 2
    tiny.assert_greedy(reply, saved("glm4"))


@slow
async def test_a_rank_that_crashes_on_a_worker_host_is_reported_there_too(saved, tmp_path, port):
    async with chatting(model=saved("llama"), hosts=HOSTS, port=port) as chat:
        await chat.until(lambda: "Waiting for 127.0.0.2 (host 1); joined: 127.0.0.1" in chat.engine.activity)
        with worker_host(tmp_path, port) as worker:
            await chat.ready()
            await chat.until(lambda: len(chat.engine.ranks) == 2)
            os.kill(chat.engine.ranks[1].pid, signal.SIGSEGV)
            _, printed = await asyncio.to_thread(worker.communicate, timeout=PATIENCE)
        assert (worker.returncode, "Rank 1" in printed, "Segmentation fault" in printed) == (1, True, True)
        await chat.until(lambda: chat.engine.problem)
        assert "Rank 1" in chat.engine.problem.cause


@slow
def test_a_host_that_never_joins_is_named(saved, port):
    slice_flags = ["--hosts", HOSTS, "--port", port, "--join-timeout", 1]
    failed = tpuchat("ask", "w9", "-m", saved("llama"), "--device", "cpu", *slice_flags, status=1)
    assert "these hosts have not joined: 127.0.0.2 (host 1)" in failed.stderr


def test_every_host_takes_the_commit_of_an_adapter_that_the_first_one_found(saved, tmp_path, hub):
    old = "01d" + "0" * 37
    hub.add("team/lora", tiny.save_adapter(tmp_path / "old", saved("llama"), seed=1)[0])
    hub.commits["team/lora"] = {old: hub.repos["team/lora"]}
    hub.add("team/lora", tiny.save_adapter(tmp_path / "new", saved("llama"), seed=2)[0])
    for revision, commit in [(old, old), (None, COMMIT)]:
        on_a_worker = LaunchSpec.of(prepare("team/lora", revision=revision, tp=2), HOSTS.split(",")).load_plan()
        assert (on_a_worker.source.name, on_a_worker.adapter.commit) == (saved("llama"), commit)
