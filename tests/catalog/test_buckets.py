"""Models, adapters and tokenizers in a bucket, through the real gcsfs."""

import json
import sys
from pathlib import Path

import pytest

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
from tests.support import tiny
from tests.support.driving import refusal, tpuchat_json
from tests.support.loading import load, prepare
from tpuchat.catalog import bucket_folder, gcs, local
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.locate import locate
from tpuchat.config.settings import model_key
from tpuchat.engine.inspect.summary import describe
from tpuchat.engine.loading.tokenizer import load_tokenizer
from tpuchat.protocol.options import EngineOptions

LEFTOVERS = (
    "optimizer.pt",
    "optimizer.bin",
    "pytorch_model.bin",
    "trainer_state.json",
    "train.json",
    "log.txt",
    "a.py",
)


@pytest.fixture(autouse=True)
def no_real_hub(hub):
    """The Hub's cache is listed too, and a model's card may name a base."""


def test_only_what_is_needed_is_fetched_and_only_when_it_changes(bucket):
    url = bucket.add("run", **model(**dict.fromkeys((*LEFTOVERS, "checkpoint-5/config.json"), b"{}")))
    source = locate(model_key(f"{url}/"))
    assert (source.name, fetched(bucket)) == (url, {"run/config.json", "run/tokenizer.json", "run/README.md"})
    fetch_weights(source)
    assert (weights_of(source), fetched(bucket)) == (weights(), {f"run/{WEIGHTS}"})

    bucket.add("run", **model(**{"trainer_state.json": b"[]", "optimizer.pt": b"later"}))  # The same bytes again.
    assert (download(url).commit, fetched(bucket)) == (source.commit, set())
    bucket.put("run/README.md", b"Two")
    assert (locate(url).is_whole, fetched(bucket)) == (True, {"run/README.md"})
    bucket.put(f"run/{WEIGHTS}", weights(b"b"), in_parts=True)
    assert (weights_of(download(url)), fetched(bucket)) == (weights(b"b"), {f"run/{WEIGHTS}"})

    [listed] = local.find()
    assert (listed.model, listed.complete) == (url, True)
    assert len(weights()) < listed.bytes < len(weights()) + 100  # The earlier weights are gone.
    assert (local.delete(url), local.find()) == (listed.bytes, [])
    assert "has no local copy" in refusal(local.delete, url)


@pytest.mark.parametrize(
    ("status", "cause"),
    [(401, "HTTP 401"), (403, "HTTP 403"), (404, "no folder"), (200, "Cannot read"), (503, "in time"), (0, "connect")],
)
def test_the_local_copy_loads_when_the_bucket_does_not_answer(bucket, monkeypatch, status, cause):
    download(url := bucket.add("run", **model()))
    bucket.status = status
    if status == 503:
        monkeypatch.setattr(gcs, "TIMEOUT_SECONDS", 0.1)
    if not status:
        bucket.close()
    source = download(url)
    assert weights_of(source) == weights()
    assert cause in source.cached_notice
    assert cause in refusal(download, "gs://lab/other")


def test_the_local_copy_loads_until_a_new_save_is_whole(bucket, set_free_bytes):
    download(url := bucket.add("run", **model()))
    del bucket.objects[f"run/{WEIGHTS}"]
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    bucket.add("run", **{f"{WEIGHTS}.index.json": json.dumps(index).encode(), "one.safetensors": weights(b"b")})
    assert "lacks 1 weight file" in download(url).cached_notice
    bucket.put("run/two.safetensors", weights(b"c"))
    bucket.damages_weights = True
    assert "arrived damaged" in download(url).cached_notice
    bucket.damages_weights = False
    set_free_bytes(1000)
    assert weights_of(download(url)) == weights()
    set_free_bytes(10**6)
    source = download(url)
    assert (source.cached_notice, (source.folder / "two.safetensors").read_bytes()) == ("", weights(b"c"))


def test_a_cancelled_download_resumes_and_two_uploads_are_never_mixed(bucket, home, monkeypatch):
    monkeypatch.setattr(bucket_folder, "PIECE_BYTES", 60_000)
    source = locate(url := bucket.add("run", **model()))
    bucket.stall_after = 100_000
    with pytest.raises(Cancel):
        fetch_weights(source, cancel_once_begun)
    bucket.resume.set()
    assert weights_of(download(url)) == weights()
    assert [first for name, first, _ in bucket.served if name.endswith(WEIGHTS)] == [0, 60_000, 120_000, 180_000]

    bucket.put(f"run/{WEIGHTS}", weights(b"b"))
    source = locate(url)
    bucket.put(f"run/{WEIGHTS}", weights(b"c"))
    assert "was replaced or deleted during the download" in refusal(fetch_weights, source)
    assert "may have just changed" in refusal(locate, url, "0" * 40)
    assert weights_of(download(url)) == weights(b"c")
    assert not partial_files(home)


def test_no_objects_name_leads_out_of_the_copy(bucket, tmp_path):
    names = ("../config.json", "../../../../config.json", "/config.json", "./config.json", "a\0config.json", "")
    odd = dict.fromkeys((*names, "additional_chat_templates/../x.json", "x" * 300 + "config.json"), b"bad")
    source = download(bucket.add("run", **model(**odd)))
    assert source.files(depth=3) == set(model())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes() == b"bad"]
    index = json.dumps({"weight_map": {"a": "../run/model.safetensors"}}).encode()
    url = bucket.add("index", **{"config.json": b"{}", f"{WEIGHTS}.index.json": index})
    assert "does not list files of its own folder" in refusal(download, url)


def test_odd_names_and_compressed_objects_work(bucket):
    url = bucket.add("a run/é #1?x=%20", **model())
    bucket.put("a run/é #1?x=%20/config.json", b'{"packed": true}', gzipped=True)
    assert download(url).table("config.json") == {"packed": True}
    assert [one.model for one in local.find()] == [url]


def test_each_wrong_url_is_explained(bucket):
    url = bucket.add("run", **{f"checkpoint-{step}/config.json": b"{}" for step in (900, 1000)})
    assert f"such as {url}/checkpoint-1000" in refusal(locate, url)
    assert "no revisions" in refusal(locate, url, "v1")
    for wrong in ("gs://", "gs://../x", "gs://lab/../x", "gs://lab//x", "gs://No Bucket/x"):
        assert "Give it as gs://BUCKET/PATH" in refusal(locate, model_key(wrong))
    for missing in ("gs://other", "gs://lab/ru", f"{url}/checkpoint-900/config.json"):
        assert f"There is no folder {missing}" in refusal(locate, missing)
    url = bucket.add("fsdp", **{"pytorch_model_fsdp_0/__0_0.distcp": b"x"})
    assert f"{url} holds a sharded FSDP checkpoint" in refusal(locate, url)


def test_without_gcsfs_the_error_has_the_install_command(bucket, monkeypatch):
    download(url := bucket.add("run", **model()))
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "install 'gcsfs" in refusal(locate, "gs://lab/other")
    assert "needs the gcsfs package" in download(url).cached_notice


def test_gguf_files_are_fetched_listed_and_deleted_one_by_one(bucket):
    url = bucket.add("packed", **{"q4.gguf": b"four", "q8.gguf": b"eight"})
    assert f"such as {url}/q4.gguf" in refusal(locate, url)
    for name in ("q4", "q8"):
        download(f"{url}/{name}.gguf")
        assert fetched(bucket) == {f"packed/{name}.gguf"}
    assert local.delete(f"{url}/q4.gguf") == 4
    assert [(one.model, Path(one.path).read_bytes()) for one in local.find()] == [(f"{url}/q8.gguf", b"eight")]


def test_inspecting_reads_only_the_headers(bucket, saved):
    description, _ = describe(EngineOptions(model=bucket.add("run", saved("llama"))))
    assert description.parameters == tiny.model("llama").num_parameters()
    assert max(size for name, _, size in bucket.served if name.endswith(WEIGHTS)) < 4000


def test_an_adapter_finds_its_base_and_a_checkpoint_the_tokenizer_of_its_run(bucket, saved, tmp_path):
    base = bucket.add("run/checkpoint-5", saved("llama"))
    for name in [name for name in bucket.objects if "tokenizer" in name or "template" in name]:
        bucket.put(name.replace("checkpoint-5/", ""), bucket.objects.pop(name)[1])
    lora, adapted = tiny.save_adapter(tmp_path / "lora", saved("llama"))
    config = json.loads(Path(lora, "adapter_config.json").read_text()) | {"base_model_name_or_path": base}
    url = bucket.add("lora", lora, **{"adapter_config.json": json.dumps(config).encode()})
    for _ in ("online", "offline"):
        assert tiny.greedy(load(url), [9], 8) == tiny.greedy(adapted, [9], 8)
        assert load_tokenizer(prepare(base)).origin == "gs://lab/run"
        assert load_tokenizer(prepare(saved("llama"), tokenizer="gs://lab/run")).origin == "gs://lab/run"
        bucket.status = 403


@pytest.mark.slow
def test_a_save_that_transformers_cannot_read_leaves_the_working_copy(bucket, saved):
    url = bucket.add("run", **{file.name: file.read_bytes() for file in Path(saved("llama")).iterdir()})
    working = download(url)
    bucket.put("run/config.json", b'{"model_type": "of_next_year"}')
    source = prepare(url).source
    assert (source.commit, source.is_whole) == (working.commit, True)
    assert "does not know the model type 'of_next_year'" in source.cached_notice


@pytest.mark.slow
def test_a_group_answers_from_a_bucket(bucket, saved):
    url = bucket.add("run", saved("llama"))
    reply = tpuchat_json("ask", "w9", "-m", url, "--tp=2", "--device=cpu", "--compile=never", "--max-new-tokens=4")
    assert (reply["model"], reply["tp_size"]) == (url, 2)
    assert reply["token_ids"] == tiny.greedy(tiny.model("llama"), reply["prompt_token_ids"], 4)
    assert bucket.served.count((f"run/{WEIGHTS}", 0, Path(saved("llama"), WEIGHTS).stat().st_size)) == 1
