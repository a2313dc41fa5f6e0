"""Scoring files, other sides and whole runs, against plain transformers."""

import json
import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support import tiny, views
from tests.support.driving import flags_for, refusal, tpuchat, tpuchat_json
from tpuchat import plot
from tpuchat.catalog.runs import checkpoints_of_run
from tpuchat.config.datasets import parse_documents, read_documents
from tpuchat.protocol.records import Turn
from tpuchat.session import windows
from tpuchat.session.sides import parse_side

CHAT = [{"role": "user", "content": "w9 w10"}, {"role": "assistant", "content": "w11 w12"}]


@given(st.data(), st.integers(0, 60), st.integers(4, 20), st.booleans())
def test_windows_predict_each_scored_token_once_from_the_tokens_before_it(data, length, window, repeat_bos):
    ids, stride = list(range(length)), data.draw(st.integers(1, window))
    scored = [position for position in ids[1:] if data.draw(st.booleans())]
    found = list(windows.cut(ids, scored, window, stride, repeat_bos))
    assert [one.ids[target] for one in found for target in one.targets] == scored
    for one in found:
        text = one.ids[repeat_bos:]
        assert len(one.ids) <= window
        assert text == list(range(text[0], text[-1] + 1))
        assert not repeat_bos or one.ids[0] == 0
        first = one.targets[0]
        assert first >= min(one.ids[first], max(window - stride, 1 + repeat_bos))


@pytest.mark.parametrize(
    ("name", "source", "contents"),
    [
        ("a.txt", "{ not a record }\n", ["{ not a record }\n"]),
        ("a.txt", '{"id": 1, "text": "a"}\n\n{"text": "b"}', ["a", "b"]),
        ("a.json", '[\n {"Text": "a"},\n {"text": "b"}\n]', ["a", "b"]),
        ("a.json", json.dumps(CHAT), [[Turn("user", "w9 w10"), Turn("assistant", "w11 w12")]]),
    ],
)
def test_a_file_is_read_as_its_records_or_as_one_text(name, source, contents):
    assert [document.content for document in parse_documents(source, name)] == contents


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "a.jsonl is empty."),
        (b"\x89PNG\r\n", "a.jsonl is an image, not text."),
        (b"\x00\x01\xfe\xff" * 9, "Cannot read a.jsonl as text"),
        (
            b'{"text": "a"}\n\n{"text": "b}\n',
            "a.jsonl is not JSON at line 3, column 13: The line ends inside a string.",
        ),
        (b'{"text": "b}', "a.jsonl is not JSON at line 1, column 10: Unterminated string."),
        (b'{"text": null}', "There is no `text` or list of `messages` in line 1 of a.jsonl. It has text (null)."),
        (
            b'{"text": "a"}\n{"body": "b"}',
            "There is no `text` or list of `messages` in line 2 of a.jsonl. It has body.",
        ),
        (b'{"text": "a"}\n{"text": 7}', "The record on line 2 of a.jsonl has content that is not text."),
        (
            b'{"text": "a"}\n' + json.dumps({"messages": CHAT[:1]}).encode(),
            "The chat in line 2 of a.jsonl has no message",
        ),
        (json.dumps({"text": "a" * 4_000_001}).encode(), "There are 4,000,001 characters in line 1 of a.jsonl"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, cause):
    (path := tmp_path / "a.jsonl").write_bytes(data)
    assert refusal(read_documents, path).replace(str(path), "a.jsonl").startswith(cause)


@pytest.mark.parametrize("source", ['{"prompt": "a", "completion": "b"}\n', '[\n  {\n    "prompt": "a"\n  }\n]'])
def test_records_of_another_kind_are_not_scored_as_text_when_they_are_piped_in(source):
    assert refusal(parse_documents, source, "the piped input").startswith("There is no `text` or list of `messages`")


def test_the_other_side_is_a_model_or_settings():
    assert parse_side(["runs/lr=3", "fast-path=off"]) == {"model": "runs/lr=3", "fast_path": "off"}
    assert "nearest valid one is dtype" in refusal(parse_side, ["dtpye=float32"])
    assert refusal(parse_side, ["a/b", "c/d"]).startswith("The other side has both a/b and c/d as its model.")


def test_a_runs_checkpoints_come_by_step_and_a_models_exports_are_none(tmp_path):
    for name in ("checkpoint-1000", "checkpoint-900", "onnx"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    (tmp_path / "checkpoint-900/trainer_state.json").write_text('{"global_step": 901}')
    (tmp_path / "model.safetensors").touch()
    found = [(one.name, one.step) for one in checkpoints_of_run(str(tmp_path))]
    assert found == [("checkpoint-900", 901), ("checkpoint-1000", 1000), ("final", None)]
    assert checkpoints_of_run(str(tmp_path / "onnx")) == checkpoints_of_run("org/name") == []


def test_a_plot_puts_each_point_at_its_place():
    assert plot.plot([0, 10, 20, 40], [3.0, 1.0, None, 2.0], width=12, height=5) == [
        "3 │●   ×    ",
        "2 │ ·      ●",
        "1 │  ●      ",
        "  └─────────",
        "   0   20",
    ]


def test_score_reads_texts_and_chats_in_the_stated_windows(warm, tmp_path):
    model, ids = tiny.reference(warm["model"])[0], tiny.ids(20)
    records = [{"text": tiny.words(20)}, {"text": ""}, {"messages": CHAT}]
    (path := tmp_path / "held-out.jsonl").write_text("".join(json.dumps(record) + "\r\n" for record in records))
    found = tpuchat_json("score", path, "--window=12", "--stride=5", "--keep", *flags_for(warm))
    of_text = [views.losses(model, ids[start : start + 12])[6 if start else 0 :] for start in (0, 5, 10)]
    of_chat = views.losses(model, [3, 9, 10, 1, 4, 11, 12, 1])[-3:]  # The answer, and the end of its turn.
    expected = torch.cat([*of_text, of_chat])
    size = len(tiny.words(20)) - len(f"w{ids[0]}") + len("w11w12")
    assert all(-token["loss"] <= token["guess_logprob"] < 0 for token in found["worst"])
    assert (found["tokens"], found["window"], found["stride"]) == (19 + 3, 12, 5)
    assert [found["loss"], found["perplexity"], found["bits_per_byte"], found["worst"][0]["loss"]] == pytest.approx(
        [
            float(one)
            for one in (expected.mean(), expected.mean().exp(), expected.sum() / math.log(2) / size, expected.max())
        ],
        rel=1e-4,
    )
    assert f"Skipped 1 record with no token to predict, first line 2 of {path}." in found["notices"]
    printed = " ".join(tpuchat("score", path, "--window=12", "--stride=5", "--keep", *flags_for(warm)).stdout.split())
    assert "In a chat, only the assistant's tokens count." in printed
    too_long = tpuchat("score", path, "--window=20000", "--keep", *flags_for(warm), status=2)
    assert "The window of 20,000 tokens is longer than the context of 16,384." in too_long.stderr
    no_effect = tpuchat("score", path, "--against=temperature=0.5", "--keep", *flags_for(warm), status=2)
    assert "does not use the setting temperature" in no_effect.stderr
    (template := tmp_path / "fussy.jinja").write_text("{{ raise_exception('No chats here') }}")
    failed = tpuchat("score", path, f"--against=chat_template={template}", "--keep", *flags_for(warm), status=2)
    assert f"The other side, chat_template={template}, failed. The chat in line 3" in failed.stderr


def test_the_activations_and_attention_commands(warm):
    model, ids = tiny.reference(warm["model"])[0], [3, 9, 10, 1, 4]
    layers = tpuchat_json("activations", "w9 w10", "--keep", *flags_for(warm))["layers"]
    largest = [float(output.abs().max()) for output in views.layer_outputs(model, ids)]
    assert [layer["max"] for layer in layers] == pytest.approx(largest, rel=1e-4)
    found = tpuchat_json("attention", "w9 w10", "--token=-2", "--layer=1", "--head=2", "--keep", *flags_for(warm))
    assert found["weights"] == pytest.approx(views.attention_rows(model, ids[:4])[1][2].tolist(), abs=1e-5)


@pytest.mark.slow
def test_a_run_is_scored_against_its_base_and_a_broken_checkpoint_costs_only_its_own_row(saved, tmp_path):
    base, run, ids = saved("llama"), tmp_path / "run", tiny.ids(40)
    _, adapted = tiny.save_adapter(run / "checkpoint-1", base)
    shutil.copytree(run / "checkpoint-1", run / "checkpoint-2")
    factors = load_file(weights := run / "checkpoint-2/adapter_model.safetensors")
    save_file({name: factor * torch.nan for name, factor in factors.items()}, weights)
    shutil.copytree(run / "checkpoint-1", run / "checkpoint-3")
    tiny.tokenizer().save_pretrained(run / "checkpoint-3")
    tokenizer = json.loads((file := run / "checkpoint-3/tokenizer.json").read_text())
    words, (first, second) = tokenizer["model"]["vocab"], (f"w{id}" for id in ids[:2])
    words[first], words[second] = words[second], words[first]
    file.write_text(json.dumps(tokenizer))
    (text := tmp_path / "a.txt").write_text(tiny.words(40))

    found = tpuchat_json("score", text, "-m", run, "--against", base, "--device=cpu", "--compile=never")
    good, broken, retokenized = found["checkpoints"]
    p, q = (
        one(torch.tensor([ids])).logits[0, :-1].detach().log_softmax(-1) for one in (tiny.reference(base)[0], adapted)
    )
    kl = float((p.exp() * (p - q)).sum(-1).mean())
    assert good["loss"] == pytest.approx(float(views.losses(adapted, ids).mean()), rel=1e-4)
    assert good["against"]["loss"] == pytest.approx(float(views.losses(tiny.reference(base)[0], ids).mean()), rel=1e-4)
    assert 0.8 * kl < good["kl"] <= kl
    assert good["top1_agreement"] == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))
    assert (broken["step"], broken["loss"], "NaN" in broken["problem"]["cause"]) == (2, None, True)
    assert (retokenized["kl"], retokenized["top1_agreement"]) == (None, None)
    assert any("different tokenizers" in notice for notice in found["notices"])
    assert found["loss"] == min(good["loss"], retokenized["loss"])
