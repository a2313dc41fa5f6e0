"""The files that users write: the config, tp_plan overrides and themes."""

import sys

import pytest

from tests.support.driving import refusal
from tpuchat import paths, themes
from tpuchat.config import rules
from tpuchat.config.settings import Settings
from tpuchat.protocol.options import EngineOptions

AS_SAVED = {
    "clean": lambda text: text.encode(),
    "Windows": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
}
however_saved = pytest.mark.parametrize("save", AS_SAVED.values(), ids=AS_SAVED)
RULES = {"layers.*.mlp.up_proj": "colwise", "lm_head": "replicate"}
# A newer Python can check a value this deep without overflowing.
DEEP_KEY_MESSAGE = "nested too deeply" if sys.version_info < (3, 12) else "stop cannot be"


@however_saved
def test_flags_outrank_a_models_section_which_outranks_the_top_level(save):
    config = 'temperature = 0.5\ntop_k = 9\ntop-p = 0.8\n[models."team/big"]\ntemperature = 0.7\ntop_k = 3\ntp = 4\n'
    paths.config_file().write_bytes(save(config))
    settings = Settings.load({"model": "team/big", "top_k": "1"})
    assert (settings.sampling.temperature, settings.sampling.top_k, settings.sampling.top_p) == (0.7, 1, 0.8)
    assert (settings.engine.tp, settings.changed({"model": "team/other"}).engine.tp) == (4, "auto")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("temprature = 1", "no setting called 'temprature'.\nThe nearest valid one is temperature."),
        ('[models."a/b"]\ncontxt = 1', "[models.\"a/b\"]: There is no setting called 'contxt'"),
        ("top_p = 7", "top_p cannot be 7"),
        ("temperature = ", "not valid TOML"),
        ("models = 3", "a section for each model"),
        pytest.param("stop = " + "[" * 1000 + "]" * 1000, "nested too deeply", id="deep lists"),
        pytest.param("stop = " + "{a = " * 1000 + "1" + "}" * 1000, "nested too deeply", id="deep tables"),
        pytest.param("stop" + ".a" * 1000 + " = 1", DEEP_KEY_MESSAGE, id="deep key"),
        pytest.param("top_k = " + "9" * 5000, "cannot be read", id="long number"),
        ('[models."./\\u0000"]', "cannot be read"),
    ],
)
def test_a_mistake_in_the_config_is_named(config, message):
    paths.config_file().write_text(config)
    assert message in refusal(Settings.load, {})


@however_saved
@pytest.mark.parametrize(
    "source",
    [
        '{\n"layers.*.mlp.up_proj": "colwise",\n"lm_head": "replicate"\n}',
        '```json\n{"layers.*.mlp.up_proj": "colwise", "lm_head": "replicate"}\n```',
        '[tp_plan]\n"layers.*.mlp.up_proj" = "colwise"\nlm_head = "replicate"',
        "tp_plan = {\n  'layers.*.mlp.up_proj': 'colwise',  # why\n  'lm_head': 'replicate',\n}",
        '    c = DistributedConfig(tp_size=4, tp_plan={"layers.*.mlp.up_proj": "colwise", "lm_head": "replicate"})',
        '"layers.*.mlp.up_proj": "colwise",\n"lm_head": "replicate",',
    ],
)
def test_overrides_are_read_as_people_paste_them(tmp_path, source, save):
    (tmp_path / "plan").write_bytes(save(source))
    assert rules.from_file(tmp_path / "plan") == RULES


BAD_PLANS = {
    "JSON": ('{"a": ' * 1000 + '"colwise"' + "}" * 1000, "nested too deeply"),
    "TOML lists": ("a = " + "[" * 1000 + "]" * 1000, "nested too deeply"),
    "TOML key": ("a" + ".a" * 1000 + ' = "colwise"', "nested too deeply"),
    "TOML table in a list": ("a = [{b" + ".b" * 1000 + " = 1}]", "a has a value of the type list"),
    "Python dicts": ("{'a': " * 1000 + "'colwise'" + "}" * 1000, "too many nested"),
    "Python signs": ("{'a': " + "-" * 10_000 + "1}", "nested too deeply"),
    "long number": ("a = 0x" + "f" * 5000, "a has a value of the type int"),
    "long number as a pattern": ("{0x" + "f" * 5000 + ": 'colwise'}", "patterns is not text"),
}


@pytest.mark.parametrize(("source", "message"), BAD_PLANS.values(), ids=BAD_PLANS)
def test_a_plan_that_is_too_deep_or_too_large_is_refused(tmp_path, source, message):
    (tmp_path / "plan").write_text(source)
    assert message in refusal(rules.from_file, tmp_path / "plan")


def test_python_in_a_plan_is_never_run(tmp_path):
    (tmp_path / "plan").write_text(f"{{'lm_head': open({str(tmp_path / 'ran')!r}, 'w').name}}")
    assert "code is never run" in refusal(rules.from_file, tmp_path / "plan")
    assert not (tmp_path / "ran").exists()


@however_saved
def test_a_users_theme_loads_and_a_bad_one_is_reported_and_skipped(save):
    dark = (paths.Path(themes.__file__).parent / "dark.toml").read_text()
    paths.themes_folder().mkdir()
    files = {"mine": dark, "colour": dark.replace("#8ab4f8", "bleu"), "key": dark.replace("primary", "primery")}
    for name, text in files.items():
        (paths.themes_folder() / f"{name}.toml").write_bytes(save(text))
    loaded, complaints = themes.load_all()
    assert sorted(loaded) == ["ansi", "dark", "high-contrast", "light", "mine"]
    assert "primary is 'bleu'" in complaints[0]
    assert "The nearest valid one is primary" in complaints[1]


def test_a_running_engines_options_do_not_hide_another_models_section():
    paths.config_file().write_text('[models."team/a"]\ncontext = 64\n[models."team/b"]\ntp = 4')
    running = EngineOptions(model="team/a", context=64, device="cpu")
    settings = Settings.load({}).adopting(running)
    assert settings.engine == running
    assert settings.changed({"model": "team/b"}).engine == EngineOptions(model="team/b", tp=4, device="cpu")
