import importlib.util
import os
from types import SimpleNamespace

import pytest

from tpuchat.engine.backends import autoload


@pytest.mark.parametrize(("package", "path", "expected"), [(None, None, "0"), (None, "/x.so", "1"), (True, None, "1")])
def test_torch_tpu_is_left_out_where_it_would_abort_for_want_of_libtpu(monkeypatch, package, path, expected):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    if path:
        monkeypatch.setenv("TPU_LIBRARY_PATH", path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: package)
    autoload.load_backend_only_for("auto")
    assert os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] == expected


@pytest.mark.parametrize(
    ("path", "is_kept"),
    [
        ("/usr/local/lib/python3.12/site-packages/libtpu/libtpu.so", False),
        ("/venv/site-packages/libtpu/libtpu.so", True),
        ("/opt/libtpu/libtpu.so", True),
    ],
)
def test_a_libtpu_that_a_notebooks_jax_chose_gives_way_to_ours(monkeypatch, path, is_kept):
    monkeypatch.setenv("TPU_LIBRARY_PATH", path)
    ours = SimpleNamespace(origin="/venv/site-packages/libtpu/__init__.py")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: ours)
    autoload.load_backend_only_for("auto")
    assert ("TPU_LIBRARY_PATH" in os.environ) == is_kept
