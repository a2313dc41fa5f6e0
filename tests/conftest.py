import asyncio
import os

import pytest
from hypothesis import settings

# Before anything imports torch. The tests' own process needs no TPU, and libtpu must never ask the metadata server.
os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ["OMP_NUM_THREADS"] = "1"  # Test processes run side by side, and idle OpenMP threads spin.
os.environ.pop("TPU_WORKER_HOSTNAMES", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_compile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, shared_compile_cache):
    """Each test has its own engine, history and config, and leaves no engine behind."""
    from tpuchat.client import process

    monkeypatch.setenv("TPUCHAT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared_compile_cache))
    (tmp_path / "home").mkdir()
    yield tmp_path / "home"
    monkeypatch.setenv("TPUCHAT_HOME", str(tmp_path / "home"))
    if members := process.family():
        asyncio.run(process.kill(members))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A tiny model's folder, by kind."""
    from tests.support import tiny

    folders = {}

    def folder_of(kind):
        if kind not in folders:
            folders[kind] = tiny.save(tmp_path_factory.mktemp(kind, numbered=False), kind)
        return folders[kind]

    return folder_of


@pytest.fixture(scope="session")
def built_simulator(tmp_path_factory):
    from tests import tpu_sim

    if not tpu_sim.WHEELS_EXIST:
        pytest.skip("torch_tpu and xla-cpu-pjrt have wheels only for Linux on x86-64")
    return tpu_sim.build(tmp_path_factory.mktemp("simulator"))


@pytest.fixture
def tpu(built_simulator, tmp_path, monkeypatch):
    """Every process that the test starts sees four TPU v5p chips."""
    from tests.tpu_sim import Simulator

    simulator = Simulator(built_simulator, tmp_path)
    for name, value in simulator.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "graphs"))
    return simulator
