"""Whose tokenizer a model gets, and what is said when it cannot be loaded."""

import json
import shutil

import pytest

from tests.support import tiny
from tests.support.driving import refusal
from tests.support.loading import prepare
from tpuchat.engine.loading import tokenizer as loading


@pytest.fixture
def checkpoint(saved, tmp_path):
    """A Trainer's checkpoint, with no tokenizer."""
    without = shutil.ignore_patterns("tokenizer*", "chat_template*")
    return shutil.copytree(saved("llama"), tmp_path / "run/checkpoint-20", ignore=without)


def load(model, **options):
    loading.require_tokenizer(plan := prepare(model, **options))
    return loading.load_tokenizer(plan)


def test_a_checkpoint_takes_the_tokenizer_of_its_run_or_else_of_its_base(checkpoint, saved):
    assert "--tokenizer" in refusal(load, checkpoint)
    (checkpoint.parent / "README.md").write_text(f"---\nbase_model: {saved('llama')}\n---\n")
    of_base = load(checkpoint)
    assert (of_base.origin, "its base model" in of_base.notices[0]) == (saved("llama"), True)
    tiny.tokenizer("of the run").save_pretrained(checkpoint.parent)
    of_run = load(checkpoint)
    assert (of_run.tokenizer.chat_template, "its training run" in of_run.notices[0]) == ("of the run", True)
    assert list(of_run.files) == [str(checkpoint.parent)]


def test_a_folder_that_is_no_checkpoint_does_not_take_its_neighbours_tokenizer(checkpoint):
    tiny.tokenizer().save_pretrained(checkpoint.parent)
    assert "no tokenizer files" in refusal(load, checkpoint.rename(checkpoint.with_name("other")))


def test_an_adapters_checkpoint_takes_the_tokenizer_of_its_run(saved, tmp_path):
    adapter, _ = tiny.save_adapter(tmp_path / "run/checkpoint-5", saved("llama"))
    assert "its base model" in load(adapter).notices[0]
    tiny.tokenizer("of the run").save_pretrained(tmp_path / "run")
    assert load(adapter).tokenizer.chat_template == "of the run"


def test_a_named_tokenizer_needs_no_model_beside_it(saved, hub, tmp_path):
    larger = tiny.tokenizer("another")
    larger.add_tokens(["w999"])
    larger.save_pretrained(tmp_path / "words")
    hub.add("team/words", tmp_path / "words")
    for name in (str(tmp_path / "words"), "team/words"):
        loaded = load(saved("llama"), tokenizer=name)
        assert (loaded.tokenizer.chat_template, loaded.origin) == ("another", name)
        assert loaded.notices == ["The tokenizer has 251 tokens and the model 250, so they may not match."]
    assert "has no model team/wrods" in refusal(load, saved("llama"), tokenizer="team/wrods")
    assert "is not a folder" in refusal(load, saved("llama"), tokenizer=str(tmp_path / "words/tokenizer.json"))
    assert "no tokenizer files" in refusal(load, saved("llama"), tokenizer=str(tmp_path))


def test_a_template_that_is_only_in_chat_template_json_is_used(checkpoint):
    tiny.tokenizer(None).save_pretrained(checkpoint)
    (checkpoint / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert load(checkpoint).tokenizer.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("name", "content", "package"),
    [
        ("tokenizer.model", b"\n\x0e\n\x05<unk>", "sentencepiece"),
        ("tokenizer.model", b"IQ== 0\n", "tiktoken"),
        ("tekken.json", b'{"config": {}}', "mistral-common"),
    ],
)
def test_a_missing_package_is_named(checkpoint, monkeypatch, name, content, package):
    monkeypatch.setattr(loading, "_is_installed", lambda one: one == "protobuf")
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: 1 / 0)
    (checkpoint / name).write_bytes(content)
    assert refusal(load, checkpoint).endswith(f"pip install {package}")


def test_a_config_with_no_vocabulary_is_refused(checkpoint):
    (checkpoint / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert "has no vocabulary" in refusal(load, checkpoint)


def test_a_tokenizer_with_code_of_its_own_names_the_flag(checkpoint):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(config))
    assert "give --trust-remote-code" in refusal(load, checkpoint)
    tiny.tokenizer().backend_tokenizer.save(str(checkpoint / "tokenizer.json"))
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "TokenizersBackend"}))
    assert "only with --trust-remote-code" in load(checkpoint).notices[0]
