"""A model that is in the cache loads, whatever the Hub, a proxy or the cache's disk does."""

import errno
import json
import os

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.catalog.files import WEIGHTS, download, fetched, model, weights, weights_of
from tests.support import tiny
from tests.support.driving import refusal, tpuchat_json
from tests.support.hub import COMMIT
from tests.support.loading import load_with_notices, prepare
from tpuchat.catalog import local
from tpuchat.catalog.locate import locate
from tpuchat.doctor.hub import hub_access
from tpuchat.engine.loading.tokenizer import load_tokenizer

NAME = "team/model"


@pytest.fixture
def cached(hub):
    hub.repos[NAME] = model()
    download(NAME)
    fetched(hub)
    return hub


def assert_falls_back(cause, commit=COMMIT):
    source = download(NAME)
    assert (source.commit, weights_of(source)) == (commit, weights())
    assert source.cached_notice.startswith(f"Using the cached copy of {NAME}, revision {commit[:7]}. ")
    assert cause in source.cached_notice


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_the_hub_refuses(cached, status):
    cached.status = status
    assert_falls_back("limiting" if status == 429 else f"HTTP {status}")


@pytest.mark.parametrize(
    "page", [b"<html>", b"", b"\xff\xfe\xfd", b"[]", b"{}", b'{"id": "a/b"}', b'{"id": "a/b", "sha": "../.."}']
)
def test_the_hub_answers_nonsense(cached, page):
    cached.status, cached.page = 200, page
    assert_falls_back("The Hub's answer cannot be used")
    assert "team/other is not in the local cache" in refusal(download, "team/other")


@pytest.mark.parametrize("start", ["socks5://", "socks5h://me:secret@", "socks://me:secret@", "http://me:secret@"])
def test_a_proxy_cannot_be_used(cached, use_proxy, start):
    use_proxy(start)
    assert_falls_back("")
    message, finding = refusal(download, "team/other"), hub_access()
    assert "ALL_PROXY" in message
    assert finding.level == "warning"
    assert finding.fix == "unset ALL_PROXY HF_ENDPOINT" or finding.fix.endswith(("ALL_PROXY", "install socksio"))
    assert "secret" not in message + finding.message + download(NAME).cached_notice


def test_the_doctor_is_not_taken_in_by_a_web_page(hub):
    hub.status = 200
    assert "answers with a web page" in hub_access().message
    hub.page = b"{}"
    assert hub_access().level == "ok"


def test_a_readme_commit_costs_only_the_readme_and_keeps_offline_use(cached, set_free_bytes, monkeypatch):
    commit = cached.push(NAME, **{"README.md": b"Two"})
    set_free_bytes(100)
    source = locate(NAME)  # This is all that `plan` does.
    assert (source.commit, source.cached_notice, source.is_whole) == (commit, "", True)
    assert fetched(cached) == {"README.md"}
    assert hf_hub_download(NAME, WEIGHTS, local_files_only=True) == str(source.folder / WEIGHTS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_falls_back("HF_HUB_OFFLINE", commit)


def test_another_program_moved_main_to_a_commit_without_weights(cached):
    commit = cached.push(NAME, **{"README.md": b"Two"})
    hf_hub_download(NAME, "config.json")
    assert [(one.model, one.complete) for one in local.find()] == [(NAME, True)]
    cached.status = 503
    assert_falls_back("HTTP 503")
    cached.status = None
    assert (download(NAME).commit, fetched(cached)) == (commit, {"README.md"})


def test_new_weights_replace_the_old_only_once_they_are_whole(cached, set_free_bytes):
    commit = cached.push(NAME, **{WEIGHTS: weights(b"b")})
    assert (locate(NAME).commit, fetched(cached)) == (commit, set())
    cached.weights_status = 500
    assert_falls_back("HTTP 500")
    cached.weights_status, cached.damages_weights = None, True
    assert_falls_back("arrived damaged")
    cached.damages_weights = False
    set_free_bytes(1000)
    assert_falls_back("needs 195 KiB of disk, and 1000 B is free")
    assert COMMIT in hf_hub_download(NAME, WEIGHTS, local_files_only=True)
    set_free_bytes(10**6)
    assert weights_of(download(NAME)) == weights(b"b")
    assert commit in hf_hub_download(NAME, WEIGHTS, local_files_only=True)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": b"{"}, "not valid JSON"),
        ({WEIGHTS: weights()[:-1]}, "cut short"),
        ({"config.json": b'{"transformers_weights": "gone.safetensors"}'}, "lacks 1 weight file"),
    ],
)
def test_the_latest_commit_is_broken(cached, files, cause):
    cached.push(NAME, **files)
    for _ in range(2):
        assert_falls_back(cause)


def test_the_repo_became_gated(cached):
    cached.push(NAME, **{"README.md": b"Two"})
    cached.gated.add(NAME)
    assert_falls_back("is gated")


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_the_cache_cannot_be_written(cached, monkeypatch, number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:  # Permissions would not stop root.
        for name in ("mkdir", "symlink", "replace"):
            patch.setattr(os, name, refuse)
        assert download(NAME).cached_notice == ""
        cached.push(NAME, **{"README.md": b"Two"})
        assert_falls_back(os.strerror(number))
        cached.repos["team/other"] = model()
        assert "set HF_HUB_CACHE" in refusal(download, "team/other")


def test_one_revision_never_stands_in_for_another(hub):
    hub.repos[NAME], hub.tags["v1"] = model(), COMMIT
    commit = hub.push(NAME, **{WEIGHTS: weights(b"b")})
    download(NAME, "v1")
    hub.status = 500
    assert weights_of(download(NAME, "v1")) == weights_of(download(NAME, COMMIT)) == weights()
    assert "The cache does have --revision v1" in refusal(download, NAME)
    for revision in ("v2", commit):
        assert "not in the local cache" in refusal(download, NAME, revision)


def test_a_gguf_file_outlives_a_commit_for_which_only_another_is_fetched(hub):
    hub.repos[NAME] = {"q4.gguf": b"four", "big/q8.gguf": b"eight"}
    download(f"{NAME}/q4.gguf")
    hub.push(NAME, **{"README.md": b"Two"})
    assert download(f"{NAME}/big").name == f"{NAME}/big/q8.gguf"
    hub.status = 500
    assert [download(one.model).commit == COMMIT for one in local.find()] == [False, True]


def test_an_adapter_and_a_tokenizer_fall_back_too(hub, saved, tmp_path):
    lora, adapted = tiny.save_adapter(tmp_path / "lora", saved("llama"))
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    hub.add("team/lora", lora)
    hub.add("team/words", tmp_path / "words")
    options = {"adapter": "team/lora", "tokenizer": "team/words"}
    load_with_notices(saved("llama"), **options)
    hub.status = 404
    loaded, notices = load_with_notices(saved("llama"), **options)
    assert tiny.greedy(loaded, [9], 8) == tiny.greedy(adapted, [9], 8)
    assert notices[0].startswith("Using the cached copy of team/lora")
    assert (
        load_tokenizer(prepare(saved("llama"), **options)).notices[0].startswith("Using the cached copy of team/words")
    )


@pytest.mark.slow
def test_the_engine_answers_from_the_cached_commit_when_the_new_weights_are_refused(xet, saved):
    xet.add(NAME, saved("llama"))
    download(NAME)
    config = json.loads(xet.repos[NAME]["config.json"]) | {"num_hidden_layers": 1}
    xet.push(NAME, **{WEIGHTS: weights(), "config.json": json.dumps(config).encode()})
    xet.weights_status = 403
    reply = tpuchat_json("ask", "w9", "-m", NAME, "--device=cpu", "--compile=never", "--max-new-tokens=4")
    assert reply["revision"] == COMMIT
    assert reply["token_ids"] == tiny.greedy(tiny.model("llama"), reply["prompt_token_ids"], 4)
    assert sum("Using the cached copy" in notice and "HTTP 403" in notice for notice in reply["notices"]) == 1
