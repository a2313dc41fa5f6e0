"""Saving settings to config.toml."""

import codecs

import pytest

from tests.support.driving import refusal
from tpuchat import paths
from tpuchat.config import saving
from tpuchat.config.settings import Settings, remember

MODEL = "team/big"
CONFIG = """\
# My settings.

top-p = 0.8   # Not too wild.

# The big one.
[models."https://huggingface.co/team/big/"]
context = 64

# The small one.
[models."team/small"]
tp = 1
"""
SAVED = """\
# My settings.

top-p = 0.5   # Not too wild.
stop = ["\\n", "é"]

# The big one.
[models."https://huggingface.co/team/big/"]
context = 64
tp = 4
tp_rules = {"layers.*.mlp.up_proj" = "colwise"}

# The small one.
[models."team/small"]
tp = 1
"""
RULES = {"layers.*.mlp.up_proj": "colwise"}
ENCODINGS = {
    "clean": lambda text: text.encode(),
    "Windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
LAYOUTS = {
    "empty": "",
    "only a comment": "# Kept",
    "a comment on the first section": '# Kept\n[models."team/big"]\ntp = 2',
    "dotted keys": 'models."team/big".tp = 2 # Kept\nmodels."team/big".tp_rules.lm_head = "replicate"\ntop_k = 1\n',
    "another model's dotted keys": 'models."team/small".tp = 2 # Kept\ntop_k = 1\n',
    "dotted keys under models": '[models]\n"team/big".tp = 2 # Kept\n"team/big".context = 64\n',
    "inline": 'models = { "team/big" = { tp = 2, tp_rules = { lm_head = "replicate" } } } # Kept\n',
    "another model inline": 'models = { "team/small" = { tp = 2 } } # Kept\n',
    "inline under models": '[models]\n"team/big" = { tp = 2 } # Kept\n',
    "rules with a header": '[models."team/big".tp_rules]\nlm_head = "replicate"\n# Kept\n[models.other]\ntp = 1\n',
    "scattered": '[models."team/big"]\ntp = 2\n[template_args] # Kept\nx = 1\n[models."team/big".tp_rules]\na = "b"\n',
    "spelled twice": '[models."team/big"]\ntp = 1 # Kept\n[models."team/big/"]\ntp-rules = {}\ntp_rules = {}\n',
}


def load(**chosen):
    return Settings.load({"model": MODEL} | chosen)


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_only_the_saved_values_change_in_the_file(encode):
    paths.config_file().write_bytes(encode(CONFIG))
    saving.save(load(), {"top_p": 0.5, "stop": ("\n", "é")}, None)
    saving.save(load(), {"tp": 4, "tp_rules": RULES}, MODEL)
    assert paths.config_file().read_bytes() == encode(SAVED)
    saving.save(load(), {"top_p": 0.8, "stop": None}, None)
    saving.save(load(), {"tp": None, "tp_rules": None}, MODEL)
    assert paths.config_file().read_bytes() == encode(CONFIG)


@pytest.mark.parametrize("source", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("rules", [RULES, {}, None])
def test_a_plan_is_saved_however_the_file_is_laid_out(source, rules):
    paths.config_file().write_text(source)
    saving.save(load(), {"tp": 4, "tp_rules": rules, "system": 'Say "hi"\n\x1b'}, MODEL)
    saving.save(load(), {"seed": 7, "template_args": {"a": [{"b": 1}]}}, None)
    saved = load()
    assert (saved.engine.tp, saved.engine.tp_rules, saved.general["seed"]) == (4, rules or {}, 7)
    assert ("# Kept" in paths.config_file().read_text()) == ("# Kept" in source)


def test_a_linked_file_stays_linked_and_keeps_its_permissions_and_a_new_one_is_private(tmp_path):
    saving.save(load(), {"watermark_keys": (1, 2)}, None)
    assert not saving.is_readable_by_others()
    real = paths.config_file().rename(tmp_path / "dotfiles.toml")
    real.chmod(0o640)
    paths.config_file().symlink_to(real)
    saving.save(load(), {"seed": 1}, None)
    assert paths.config_file().is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("watermark_keys = [1, 2]\nseed = 1\n", 0o640)
    real.chmod(0o440)
    assert "read-only" in refusal(saving.save, load(), {"seed": 2}, None)


def test_the_file_is_read_again_and_left_alone_if_it_cannot_be_edited():
    settings = load()
    paths.config_file().write_text("context = 64\n")
    assert saving.save(settings, {"seed": 1}, None).engine == settings.engine
    assert paths.config_file().read_text() == "context = 64\nseed = 1\n"
    assert "no null" in refusal(saving.save, settings, {"template_args": {"a": None}}, None)
    paths.config_file().write_text("context = \n")
    message = refusal(saving.save, settings, {"seed": 1}, None)
    assert "not valid TOML" in message
    assert "left as it is" in message
    assert paths.config_file().read_text() == "context = \n"


def test_saving_never_changes_what_is_in_effect():
    paths.config_file().write_text(f'[models."{MODEL}"]\ntop_k = 3\ncontext = 64\n')
    settings = load(top_k=5, seed=1)
    saved = saving.save(settings, {"top_k": 5, "seed": 1}, None)
    assert saved.chosen == {"model": MODEL, "top_k": 5}  # The model's section would outrank the saved top_k.
    saved = saving.save(saved, {"tp": 4, "context": None}, MODEL)
    assert (saved.engine, saved.sampling) == (settings.engine, settings.sampling)


def test_a_saved_theme_is_not_outranked_by_the_remembered_one():
    remember(theme="ansi", model=MODEL)
    assert saving.save(load(), {"theme": "light"}, None).preferences.theme == "light"
    assert (Settings.load({}).preferences.theme, Settings.load({}).engine.model) == ("light", MODEL)


@pytest.mark.parametrize("name", ["trust_remote_code", "kernels"])
def test_permission_to_run_code_is_saved_for_one_model_only(name):
    assert "one model at a time" in refusal(saving.save, load(), {name: True}, None)
    saving.save(load(), {name: True}, MODEL)
    assert [getattr(load(model=model).engine, name) for model in (MODEL, "team/other")] == [True, False]


def test_a_value_that_a_save_replaced_holds_only_until_the_model_changes():
    paths.config_file().write_text(CONFIG)
    saved = saving.save(Settings.load({"model": MODEL}), {"tp": 4}, MODEL)
    assert saved.engine.tp == "auto"  # Saving loads nothing.
    assert saved.changed({"model": "team/small"}).engine.tp == 1
    assert saved.changed({"model": MODEL}).engine.tp == 4
