"""Sharing a TPU host with other engines and other users, on the simulator."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support import tiny
from tests.support.driving import ROOT, chatting, tpuchat_json
from tpuchat import libtpu_env

pytestmark = pytest.mark.slow
KAGGLE = {
    "PJRT_DEVICE": "TPU",
    "TPU_PROCESS_ADDRESSES": "local",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
    "TPU_WORKER_HOSTNAMES": "WARNING: could not determine TPU worker hostnames, or IP addresses",
}


def chips_held_by(pid):
    return [file.path[-1] for file in psutil.Process(pid).open_files() if "/dev/vfio/" in file.path]


async def test_two_homes_hold_two_models_on_one_chip_each_despite_kaggles_variables(tpu, saved, tmp_path, monkeypatch):
    for name, value in KAGGLE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path / 'hlo'}")
    async with chatting(model=saved("gpt2"), device="auto", dtype="float32", context=32) as first:
        await first.ready()
        await first.until(lambda: first.engine.ranks)
        assert chips_held_by(first.engine.ranks[0].pid) == ["0"]
        programs = "".join(file.read_text() for file in tmp_path.glob("hlo/*before_optimizations.txt"))
        assert 0 < programs.count(" dot(") == programs.count("operand_precision={highest,highest}")

        flags = ["--dtype=float32", "--context=32", "--compile=never", "--max-new-tokens=2"]
        second = tpuchat_json("ask", "w9", "-m", saved("gpt2"), *flags, env={"TPUCHAT_HOME": str(tmp_path / "other")})
    assert second["token_ids"] == tiny.greedy(tiny.model("gpt2"), second["prompt_token_ids"], 2)
    assert "Other chips are in use, so the model runs on chip 1." in second["notices"]
    seen = tpu.libtpu_environment()
    assert (seen["TPU_VISIBLE_CHIPS"], seen["ALLOW_MULTIPLE_LIBTPU_LOAD"]) == ("1", "1")
    assert {seen[name] for name in libtpu_env.BOUNDS} == {"1,1,1"}
    assert (seen["TPU_WORKER_HOSTNAMES"], "TPU_PROCESS_ADDRESSES" in seen) == ("localhost", False)
    assert seen["TPU_LOG_DIR"].startswith(str(tmp_path / "other"))


# A /dev/shm of our own, in which another user has run torch_tpu. Root then gives up its right to write anywhere.
AS_A_SECOND_USER = """
mount -t tmpfs tmpfs /dev/shm && install -d -o nobody -m 755 /dev/shm/torch_tpu_cache &&
exec setpriv --bounding-set=-dac_override --inh-caps=-dac_override "$@"
"""
COMPILE_AROUND_A_LOGOUT = """
import os
from tpuchat.engine import environment
from tpuchat.protocol.options import EngineOptions

assert environment.prepare(EngineOptions()) == []
import torch
from tests.support.driving import wait_for

print((torch.ones(2).to("tpu") + 1).sum().item())
os.rmdir("/dev/shm/torch_tpu_cache")
wait_for(lambda: os.path.exists("/dev/shm/torch_tpu_cache"))
print((torch.ones(3).to("tpu") * 2).sum().item())
"""


def test_a_second_user_can_compile_and_so_can_an_engine_whose_shared_memory_was_emptied(tpu, home):
    as_second_user = ["unshare", "--mount", "sh", "-c", AS_A_SECOND_USER, "sh"]
    if os.geteuid() or subprocess.run([*as_second_user, "true"], capture_output=True).returncode:
        pytest.skip("This needs root, and a mount namespace")
    command = [*as_second_user, sys.executable, "-c", COMPILE_AROUND_A_LOGOUT]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-2:]) == (0, ["4.0", "6.0"]), done.stderr[-3000:]
    assert list(home.glob("cache/compiled/xla/*/*.bin"))
