import asyncio
import os
import signal
import subprocess
import tempfile

import pytest
from hypothesis import settings

# Before anything imports torch. The tests' own process needs no TPU, and libtpu must never ask the metadata server.
os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")  # Nor may gcsfs or google-auth.
os.environ["OMP_NUM_THREADS"] = "1"  # Test processes run side by side, and idle OpenMP threads spin.
os.environ.pop("TPU_WORKER_HOSTNAMES", None)

# A shell starts a background job with SIGINT ignored, and its children inherit that. Several tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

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
    if not (tmp_path / "home/state").is_symlink():
        asyncio.run(process.kill(process.family()))


@pytest.fixture(scope="session")
def shared_engine(saved, tmp_path_factory, shared_compile_cache):
    from tests.support.driving import SHARED, TPUCHAT, flags_for

    folder, settings = tmp_path_factory.mktemp("shared"), {"model": saved("llama"), **SHARED}
    env = os.environ | {"TPUCHAT_HOME": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(shared_compile_cache)}
    start = [*TPUCHAT, "ask", "w9", "--keep", "--max-new-tokens=1", *flags_for(settings)]
    subprocess.run(start, env=env, stdin=subprocess.DEVNULL, check=True)
    yield folder, settings
    subprocess.run([*TPUCHAT, "engine", "stop"], env=env, check=True)


@pytest.fixture
def warm(shared_engine, home):
    """The settings of a running engine with the tiny Llama. It saves seconds, and must be left running."""
    folder, settings = shared_engine
    (home / "state").symlink_to(folder / "state")
    return settings


@pytest.fixture
def terminal():
    """A tmux of our own, in which to run the app."""
    from tests.support.terminal import Terminal

    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        yield (tmux := Terminal(folder))
        tmux("kill-server", check=False)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub of our own and an empty cache, for this process and those it starts."""
    from huggingface_hub import constants

    from tests.support.hub import Hub

    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server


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
