"""The headings of a comparison, and where its replies first differ."""

import pytest
from msgspec.structs import replace

from tpuchat.config.settings import Settings
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Reply, Setup, TokenLogprobs
from tpuchat.session.compare import first_difference
from tpuchat.session.compare_labels import labels
from tpuchat.session.model_names import ModelNames

SETUP = Setup(
    model="a/b",
    revision="1" * 40,
    device="cpu",
    chip="x",
    dtype="bfloat16",
    tp_size=1,
    tp_plan={},
    context=64,
    versions={},
)


@pytest.mark.parametrize(
    ("first", "given", "second", "expected"),
    [
        (
            {},
            {"adapter": "/runs/lora"},
            {"adapter": "/runs/lora", "dtype": "float32", "adapter_revision": "2", "versions": {"peft": "1"}},
            ["b · dtype=bfloat16", "b + lora · dtype=float32"],
        ),
        (
            {"model": "/runs/a/out/checkpoint-20"},
            {"model": "/runs/b/out/checkpoint-20"},
            {"model": "/runs/b/out/checkpoint-20", "revision": None},
            ["a/out/checkpoint-20", "b/out/checkpoint-20"],
        ),
        (
            {},
            {"tp": "4"},
            {"tp_size": 4, "tp_plan": {"q": "colwise"}, "context": 99},
            ["tp=1 · context=64", "tp=4 · context=99"],
        ),
        ({}, {"compile": "never"}, {}, ["compile=auto", "compile=never"]),
        ({}, {"seed": "3"}, {"revision": "2" * 40}, ["seed=default · revision=1111111", "seed=3 · revision=2222222"]),
    ],
)
def test_labels(first, given, second, expected):
    before = Settings(chosen={"compile": "auto"})
    replies = [Reply(setup=replace(SETUP, **changes)) for changes in (first, second)]
    assert labels(given, [before, before.changed(given)], replies, ModelNames(list)) == expected


def test_another_models_own_temperature_is_named():
    replies = [
        Reply(setup=replace(SETUP, model=model), sampling=Sampling(temperature=temperature))
        for model, temperature in (("a/b", 0.6), ("a/c", 1.0))
    ]
    shown = labels({"model": "a/c"}, [Settings()] * 2, replies, ModelNames(list))
    assert shown == ["b · temperature=0.6", "c · temperature=1.0"]


@pytest.mark.parametrize(
    ("ours", "theirs", "texts", "expected"),
    [
        ([(1, "a"), (2, "b")], [(7, "a"), (8, "c")], ("ab", "ac"), 1),
        ([(1, "a"), (2, "b")], [(7, "ab")], ("ab", "ab"), None),
        ([(1, "\ufffd"), (2, "\ufffd")], [(1, "\ufffd"), (3, "\ufffd")], ("é", "è"), 1),
    ],
)
def test_two_models_are_compared_by_the_text_of_their_tokens(ours, theirs, texts, expected):
    replies = [
        Reply(
            text=text,
            setup=replace(SETUP, model=model),
            logprobs=[TokenLogprobs(id, 0, spelling, 0, []) for id, spelling in tokens],
        )
        for model, text, tokens in zip(("a/b", "a/c"), texts, (ours, theirs), strict=True)
    ]
    assert first_difference(*replies) == expected
