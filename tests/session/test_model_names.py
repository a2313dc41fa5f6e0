"""Short names for models."""

import pytest

from tpuchat.session.model_names import ModelNames


@pytest.mark.parametrize(
    ("model", "others", "name"),
    [
        ("Qwen/Qwen3-8B", ["Qwen/Qwen3-0.6B"], "Qwen3-8B"),
        ("Qwen/Qwen3-8B", ["unsloth/Qwen3-8B"], "Qwen/Qwen3-8B"),
        ("/runs/a/checkpoint-20", [], "a/checkpoint-20"),
        ("/runs/a/out/checkpoint-20", ["/runs/b/out/checkpoint-20"], "a/out/checkpoint-20"),
    ],
)
def test_a_name_is_as_short_as_it_can_be_and_still_tell_models_apart(model, others, name):
    assert ModelNames(lambda: others).short(model) == name
