import os
import shutil
import socket

import pytest
from huggingface_hub import close_session, constants

from tests.support.bucket import Bucket


@pytest.fixture
def xet(hub, tmp_path, monkeypatch):
    """The Hub, with its large files on Xet, and the real hf_xet turned on here and in the processes we start."""
    hub.has_xet = True
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "0")
    monkeypatch.setattr(constants, "HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    return hub


@pytest.fixture
def bucket(monkeypatch):
    with Bucket() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
        assert not server.credentials_seen


@pytest.fixture
def use_proxy(monkeypatch):
    """Sets ALL_PROXY to a port of ours that refuses connections. `start` is the URL up to the host."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        def use(start):
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                monkeypatch.delenv(name)
            monkeypatch.setenv("ALL_PROXY", f"{start}127.0.0.1:{closed.getsockname()[1]}")
            close_session()

        yield use
    close_session()


@pytest.fixture
def set_free_bytes(monkeypatch):
    usage = shutil.disk_usage("/")
    return lambda free: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
