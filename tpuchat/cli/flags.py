"""The flags that several commands share, generated from the table of settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tpuchat.config import rules, templates
from tpuchat.config.fields import FIELDS
from tpuchat.config.settings import Settings
from tpuchat.errors import BadInput

_Command = TypeVar("_Command", bound=Callable[..., Any])

ENGINE = (
    "device",
    "dtype",
    "quantize",
    "context",
    "revision",
    "trust_remote_code",
    "kernels",
    "adapter",
    "tokenizer",
    "compile",
    "fast_path",
    "tp",
    "tp_rules",
)
SLICE = ("hosts", "port", "join_timeout")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
SAMPLING = ("temperature", "top_k", "top_p", "min_p", *PENALTIES, "seed", "max_new_tokens", "stop")
DECODING = ("json_schema", "drafting", "beams", "watermark")
TEMPLATING = ("thinking", "template_args", "chat_template")
OTHER = ("system", "raw", "logprobs", "theme", "keep_warm_minutes")
FILE = click.Path(path_type=Path)
model_flag = click.option("-m", "--model", help="A Hub id, a folder or a gs:// URL")
keep_flag = click.option("--keep", is_flag=True, help="Leave the engine running for the next command")
_METAVARS = {"tokenizer": "MODEL", "chat_template": "FILE", "json_schema": "FILE"}


def for_settings(*names: str) -> Callable[[_Command], _Command]:
    """Return a decorator that adds a flag for each of the named settings."""

    def decorate(command: _Command) -> _Command:
        for name in reversed(names):
            add_flags = {"tp_rules": _rule_flags, "template_args": _template_arg_flag}.get(name) or _flag(name)
            command = add_flags(command)
        return command

    return decorate


def for_chatting(command: _Command) -> _Command:
    """Add the flags that `tpuchat chat` and `tpuchat ask` share."""
    command = for_settings(*ENGINE, *SLICE, *SAMPLING, *DECODING, *TEMPLATING, *OTHER)(command)
    command = keep_flag(command)
    command = click.option(
        "--continue", "resume", is_flag=True, help="Continue the latest chat; the app prefers one that was cut off"
    )(command)
    return click.option("--messages", type=FILE, help="Start from a JSON list of role and content")(command)


def to_settings(flags: dict[str, Any]) -> Settings:
    """Load the config file, and apply the flags that were given on top of it."""
    if flags.get("model") is not None and not flags["model"].strip():
        raise BadInput("The model's name is empty.", "Give a Hub id such as Qwen/Qwen3-0.6B, or a folder.")
    plan_file, rule_flags = flags.pop("tp_plan", None), flags.pop("tp_rule", ())
    template_args = templates.parse_arguments(flags.pop("template_arg", ()))
    settings = Settings.load({name: value for name, value in flags.items() if value not in (None, ())})
    if template_args:
        settings = settings.changed({"template_args": settings.templating.template_args | template_args})
    file_rules = rules.from_file(plan_file) if plan_file else {}
    if overrides := file_rules | rules.from_flags(rule_flags):
        return settings.changed({"tp_rules": settings.engine.tp_rules | overrides})
    return settings


def _flag(name: str) -> Callable[[_Command], _Command]:
    field, flag = FIELDS[name], "--" + name.replace("_", "-")
    if field.is_switch:
        return click.option(flag, is_flag=True, default=None, help=field.description)
    metavar = "|".join(field.choices) or ("TEXT" if field.repeats or field.expects == "text" else "N")
    help = field.description + (" (repeats)" if field.repeats else "")
    return click.option(flag, metavar=_METAVARS.get(name, metavar), multiple=field.repeats, help=help)


def _template_arg_flag(command: _Command) -> _Command:
    help = "A variable of the chat template; VALUE is JSON or a string (repeats)"
    return click.option("--template-arg", metavar="KEY=VALUE", multiple=True, help=help)(command)


def _rule_flags(command: _Command) -> _Command:
    command = click.option("--tp-rule", metavar="PATTERN=STYLE", multiple=True, help="One override (repeats)")(command)
    return click.option("--tp-plan", type=FILE, help="Overrides as JSON, TOML or a Python dict")(command)
