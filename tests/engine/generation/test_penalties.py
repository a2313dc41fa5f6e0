from collections import Counter

import pytest

from tests.support import backends, tiny
from tests.support.loop import Loop


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"presence_penalty": 1.5}, "host"),
        ({"frequency_penalty": 0.7}, "generate"),
        ({"frequency_penalty": -2}, "device"),
    ],
)
def test_penalties_and_bias_follow_openais_formula(settings, path, fresh_compiler):
    model, prompt, bias = tiny.model("llama"), [7, 8, 9] * 3, {7: 6.0, 8: 5.5, 20: -100.0}
    expected = []
    for _ in range(12):
        scores = tiny.logprobs(model, prompt + expected)
        for id, shift in bias.items():
            scores[id] += shift
        for id, count in Counter(expected).items():
            scores[id] -= count * settings.get("frequency_penalty", 0) + settings.get("presence_penalty", 0)
        expected.append(int(scores.argmax()))

    loop = Loop(model, *((backends.Padded(), "auto") if path == "device" else (backends.cpu(), "never")))
    if path == "generate":
        loop.warmup.runner = None
    assert loop.reply(prompt, 12, bias=bias, **settings).token_ids == expected
    assert loop.reply(prompt, 12, bias=bias).token_ids != expected
