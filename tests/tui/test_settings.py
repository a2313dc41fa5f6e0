"""The Settings screen."""

from types import SimpleNamespace

import pytest
from transformers import GenerationConfig

from tests.support.piloting import using
from tests.support.scripted import ready
from tpuchat import paths
from tpuchat.config.fields import FIELDS
from tpuchat.config.settings import Settings
from tpuchat.engine.loading import generation_defaults
from tpuchat.protocol.options import EngineOptions
from tpuchat.session.save_offers import save_offers
from tpuchat.session.setting_sources import Source, Sourced, trace
from tpuchat.tui import setting_text
from tpuchat.tui.actions import words


def test_every_setting_is_in_one_group():
    assert sorted(["tp_rules", *(name for names in setting_text.GROUPS.values() for name in names)]) == sorted(FIELDS)


@pytest.mark.parametrize(
    ("config", "names"),
    [({}, []), ({"do_sample": False}, ["temperature"]), ({"do_sample": True, "top_k": 20}, ["top_k"])],
)
def test_only_what_the_generation_config_gives_is_the_models(config, names):
    assert (
        generation_defaults.sampling(SimpleNamespace(generation_config=GenerationConfig(**config))).given_names == names
    )


def test_a_context_that_tpuchat_chose_is_a_default_and_secret_keys_are_not_shown():
    settings = Settings().changed({"watermark_keys": [918273]})
    traced = trace(settings, ready(EngineOptions()).loaded, system=None, theme="dark", default_theme="dark")
    assert (traced["context"].source, traced["context"].outcome) == (Source.DEFAULT, "64")
    lines = [setting_text.row(traced["watermark_keys"], 140), *setting_text.explanation(traced["watermark_keys"])]
    assert not any("918273" in line.plain for line in lines)


def test_a_secret_or_permission_to_run_code_is_saved_only_when_it_is_selected():
    settings = Settings().changed({"model": "team/big", "seed": 1, "watermark_keys": [7], "trust_remote_code": True})
    traced = trace(settings, None, system=None, theme="dark", default_theme="dark")
    offers = save_offers(settings, traced["trust_remote_code"], traced.values())
    assert [(offer.values, offer.model) for offer in offers] == [
        ({"trust_remote_code": True}, "team/big"),
        ({"seed": 1}, "team/big"),
        ({"seed": 1}, None),
    ]


async def test_a_setting_is_changed_saved_and_removed_and_a_bad_value_refused(warm):
    paths.config_file().write_text("# Mine.\n")
    async with using(**warm) as user:
        await user.press("f7", "down")
        await user.sees("Sampling", "top_k 50 default")
        await user.press("enter", "x", "enter")
        await user.sees("top_k cannot be")
        await user.press("enter", "7", "enter")
        await user.sees("top_k 7 set in this run")
        await user.press("s", "down", "enter")
        await user.sees("top_k 7 saved for all models")
        assert paths.config_file().read_text() == "# Mine.\ntop_k = 7\n"
        await user.press("delete", "y")
        await user.sees("top_k 50 default")
        assert paths.config_file().read_text() == "# Mine.\n"
        for key in ("pagedown", "pagedown", "pageup", "pageup", "left"):
            await user.press(key)
            name = user.app.screen.options.highlighted_option.prompt.plain[2:].split()[0]
            await user.sees(f"─ {name} ─")
            assert any(line[3:].startswith(f"{name} ") for line in user.screen.splitlines()[2:-7])


def test_a_stop_string_is_shown_as_it_would_be_typed():
    stops = ('it\'s "x"', "a b", '"')
    assert tuple(words(Sourced(FIELDS["stop"], {}).typed(stops))) == stops
