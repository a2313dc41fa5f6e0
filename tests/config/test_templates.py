"""Template settings, as flags, in the config and in a saved chat."""

import json

import pytest

from tests.support.driving import refusal
from tpuchat import paths
from tpuchat.cli.flags import to_settings
from tpuchat.config import chat_settings
from tpuchat.config.settings import Settings
from tpuchat.config.templates import format_arguments, parse_arguments, read_template


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        (
            ["a=false", "b=1.5", 'c="1"', "d=x=1 y=2", "e=", "f=NaN"],
            {"a": False, "b": 1.5, "c": "1", "d": "x=1 y=2", "e": "", "f": "NaN"},
        ),
        ('a=two words b={"c": "d e=f"} g=null', {"a": "two words", "b": {"c": "d e=f"}, "g": None}),
        ("a='it b=c' d=it's", {"a": "it b=c", "d": "it's"}),
    ],
)
def test_a_value_is_json_or_else_a_string_and_is_shown_so_that_it_reads_back(given, arguments):
    assert parse_arguments(given) == arguments
    assert parse_arguments(format_arguments(arguments)) == arguments


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["a"], "KEY=VALUE"),
        (["a-b=1"], "cannot be the name"),
        (["a=False"], "Write false"),
        (["a=\udcff"], "not UTF-8"),
        ({"a": 10**30}, "huge number"),
        (3, "KEY=VALUE"),
    ],
)
def test_a_bad_argument_is_refused(given, message):
    assert message in refusal(parse_arguments, given)


def test_flags_add_to_the_configs_arguments():
    paths.config_file().write_text("thinking = false\ntemplate_args = { a = 1, day = 2030-01-02 }")
    templating = to_settings({"template_arg": ("a=2",)}).templating
    assert (templating.thinking, templating.template_args) == ("off", {"a": 2, "day": "2030-01-02"})


def test_a_chat_remembers_them_and_keeps_its_files_from_another_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"thinking": "low", "template_arg": "a=[1]", "chat_template": "my.jinja", "tokenizer": "team/words"}
    first = Settings.load({"model": "team/model"} | given)
    remembered = chat_settings.to_remember(first)
    monkeypatch.chdir("/")
    same = chat_settings.for_continued_chat(Settings(), "team/model", remembered)
    assert (same.templating.chat_template, same.engine.tokenizer) == (str(tmp_path / "my.jinja"), "team/words")
    other = chat_settings.for_continued_chat(Settings.load({"model": "team/other"}), "team/model", remembered)
    assert (other.templating.thinking, other.templating.template_args) == ("low", {"a": [1]})
    assert (other.templating.chat_template, other.engine.tokenizer) == (None, None)


def test_a_template_is_read_from_jinja_or_json(tmp_path):
    def read(name, content):
        (tmp_path / name).write_text(content)
        return read_template(str(tmp_path / name))

    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    assert read("a.jinja", "\ufeffone\r\ntwo") == "one\ntwo"
    assert read("a.json", json.dumps({"chat_template": "yes", "other": 1})) == "yes"
    assert read("a.json", json.dumps({"chat_template": named})) == "yes"
    assert "holds no chat template" in refusal(read, "a.json", "{}")
    assert "holds no chat template" in refusal(read, "a.jinja", "\n")
    assert "Cannot read a chat template" in refusal(read, "a.json", "{{ messages }}")


def test_off_is_refused_for_a_switch_since_the_string_would_count_as_true():
    assert "Write false" in refusal(parse_arguments, ["enable_thinking=off"])
    assert parse_arguments(["thinking_mode=off"]) == {"thinking_mode": "off"}
