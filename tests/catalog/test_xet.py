"""Downloads through the real hf_xet client, and over plain HTTP."""

import errno
import os
import signal
import subprocess

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils import WeakFileLock

from tests.catalog.files import (
    WEIGHTS,
    Cancel,
    cancel_once_begun,
    download,
    fetched,
    model,
    partial_files,
    weights,
    weights_of,
)
from tests.support.driving import PATIENCE, TPUCHAT, refusal, tpuchat_json
from tpuchat.catalog import tensors
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.locate import locate


def test_weights_arrive_whole_and_other_programs_find_them(xet):
    xet.repos["team/model"] = model(**{WEIGHTS: (data := weights(size=20_000_000))})
    source, progress = locate("team/model"), []
    fetch_weights(source, lambda *counts: progress.append(counts))
    assert weights_of(source) == data
    assert fetched(xet) == {"config.json", "README.md", "xet:tokenizer.json", f"xet:{WEIGHTS}"}
    assert progress == sorted(progress)
    assert (progress[0], progress[-1]) == ((0, len(data)), (len(data), len(data)))
    assert hf_hub_download("team/model", WEIGHTS, local_files_only=True) == str(source.folder / WEIGHTS)


@pytest.mark.parametrize(
    ("has_xet", "ending", "status"),
    [(True, signal.SIGINT, 130), (True, signal.SIGKILL, -9), (False, signal.SIGINT, 130)],
)
def test_a_stalled_download_ends_on_a_signal_and_leaves_no_partial_file(xet, tmp_path, has_xet, ending, status):
    xet.repos["team/model"], xet.stall_after, xet.has_xet = model(), 100_000, has_xet
    with subprocess.Popen([*TPUCHAT, "models", "download", "team/model"]) as downloading:
        try:
            assert xet.stalled.wait(PATIENCE)
            downloading.send_signal(ending)
            assert downloading.wait(PATIENCE) == status  # The server never resumes.
        finally:
            downloading.kill()
    assert len(partial_files(tmp_path)) == (0 if has_xet else 1)  # Plain HTTP resumes from its own.
    xet.stall_after = None
    assert weights_of(download("team/model")) == weights()
    assert not partial_files(tmp_path)


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_cancel_frees_the_file_for_the_next_download(xet, tmp_path, monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    xet.repos["team/model"] = model()
    source, xet.stall_after = locate("team/model"), 100_000
    with pytest.raises(Cancel):
        fetch_weights(source, cancel_once_begun)
    xet.stall_after = None
    assert weights_of(download("team/model")) == weights()  # The first transfer has let go of its lock.
    assert not partial_files(tmp_path)


@pytest.mark.parametrize(("status", "fix"), [(403, "hf auth login"), (404, "HF_HUB_DISABLE_XET=1")])
def test_a_refusal_of_the_storage_has_a_cause_and_a_fix(xet, tmp_path, status, fix):
    xet.repos["team/model"], xet.weights_status = model(), status
    message = refusal(download, "team/model")
    assert f"Xet storage answered with HTTP {status} for {WEIGHTS} of team/model." in message
    assert fix in message
    assert not partial_files(tmp_path)


def test_a_disk_that_fills_up_is_named(xet, monkeypatch):
    def fill_up(*_):
        raise RuntimeError(f"Task error: I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")

    xet.repos["team/model"] = model()
    source = locate("team/model")
    monkeypatch.setattr("tpuchat.catalog.xet._transfer", fill_up)
    assert "set HF_HUB_CACHE to a folder on a larger disk" in refusal(fetch_weights, source)


def test_the_orphans_of_other_programs_are_removed_unless_they_are_being_written(hub, tmp_path):
    hub.repos["team/model"] = model()
    source, blobs = locate("team/model"), tmp_path / "hub/models--team--model/blobs"
    for name in ("dead.0a1b2c3d.incomplete", "busy.0a1b2c3d.incomplete"):
        (blobs / name).write_bytes(b"part")
    with WeakFileLock(tmp_path / "hub/.locks/models--team--model/busy.lock"):
        fetch_weights(source)
    assert partial_files(tmp_path) == [blobs / "busy.0a1b2c3d.incomplete"]


def test_xet_works_when_its_own_cache_cannot_be_written(xet, tmp_path):
    xet.repos["team/model"] = model()
    (tmp_path / "file").touch()
    tpuchat_json("models", "download", "team/model", env={"HF_XET_CACHE": str(tmp_path / "file/xet")})
    assert f"xet:{WEIGHTS}" in fetched(xet)


def test_a_cache_without_symlinks_holds_the_weights_once(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    hub.repos["team/model"] = model()
    assert weights_of(download("team/model")) == weights()
    assert not list(tmp_path.glob("hub/*/blobs/*"))


def test_a_mirror_that_lists_no_sizes_still_gets_headers_progress_and_a_check_of_the_disk(hub, set_free_bytes):
    hub.repos["team/model"], hub.lists_sizes, progress = model(), False, []
    source = locate("team/model")
    assert source.size("model.safetensors") == len(weights())
    assert tensors.read_all(source)
    set_free_bytes(1000)
    assert "needs 195 KiB of disk" in refusal(fetch_weights, source)
    set_free_bytes(10**6)
    fetch_weights(source, lambda *counts: progress.append(counts))
    assert progress[-1] == (len(weights()), len(weights()))


def test_damaged_weights_are_discarded(hub, tmp_path):
    hub.repos["team/model"], hub.damages_weights = model(), True
    assert "arrived damaged" in refusal(download, "team/model")
    assert not partial_files(tmp_path)


def test_weights_that_the_cache_has_under_another_repo_take_no_download_or_space(xet, set_free_bytes):
    xet.repos["team/model"] = xet.repos["team/fork"] = model()
    hf_hub_download("team/model", WEIGHTS)
    source = locate("team/fork")
    fetched(xet)
    set_free_bytes(0)
    fetch_weights(source)
    assert (weights_of(source), fetched(xet)) == (weights(), set())
