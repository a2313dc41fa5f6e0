import os

import pytest

from tpuchat.engine.backends import autoload


@pytest.mark.parametrize(("package", "path", "expected"), [(None, None, "0"), (None, "/x.so", "1"), (True, None, "1")])
def test_torch_tpu_is_left_out_where_it_would_abort_for_want_of_libtpu(monkeypatch, package, path, expected):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    if path:
        monkeypatch.setenv("TPU_LIBRARY_PATH", path)
    monkeypatch.setattr(autoload.importlib.util, "find_spec", lambda _: package)
    autoload.load_backend_only_for("auto")
    assert os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] == expected
