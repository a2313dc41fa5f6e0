"""The table of commands. Slash commands, completion, key bindings, the palette and the help are all built from it."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from textual.app import App

from tpuchat.config.fields import FIELDS
from tpuchat.errors import BadInput, nearest
from tpuchat.tui import actions, experiments

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp


@dataclass(frozen=True)
class Command:
    name: str
    run: Callable[["ChatApp", str], Awaitable[None]]
    description: str
    argument: str = ""  # As the help shows it. Square brackets mean that it is optional.
    key: str = ""
    aliases: tuple[str, ...] = ()
    page: str = ""  # The screen that its key opens.

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.argument}".strip()

    @property
    def key_label(self) -> str:
        return self.key.title()


def _opening(name: str, description: str, key: str, argument: str = "", aliases: tuple[str, ...] = ()) -> Command:
    """Return the command that opens the screen of the same name."""
    return Command(name, actions.page(name), description, argument, key, aliases, page=name)


TABLE = (
    _opening("help", "List every key and command", "f1"),
    Command("new", actions.new_chat, "Start a new chat", key="ctrl+n", aliases=("clear",)),
    Command("regen", actions.regenerate, "Regenerate the reply, as a new branch", key="ctrl+r", aliases=("retry",)),
    Command("continue", actions.continue_reply, "Continue a reply that was cut short"),
    Command("edit", actions.edit, "Edit your last message, as a new branch"),
    Command("set", actions.set_value, "Change a setting; no value resets it", "NAME [VALUE]"),
    _opening("settings", "See, change and save the settings", "f7", aliases=("show",)),
    Command("system", actions.set_system, "Set the system prompt; `off` removes it", "[TEXT]"),
    Command("think", actions.set_thinking, "Thinking: on, off, low, medium, high, default", "[LEVEL]"),
    Command("model", actions.switch_model, "Switch model, or browse them", "[MODEL]", "f3", ("models",), page="models"),
    _opening("history", "Search and open saved chats", "ctrl+f", "[TEXT]", ("load",)),
    Command("rename", actions.rename, "Give this chat a title", "TITLE"),
    Command("save", actions.save_chat, "Export this chat as .md or .json", "[FILE]", aliases=("export",)),
    Command("copy", actions.copy, "Copy the last reply, or its Nth code block", "[N]"),
    Command("write", actions.write, "Save the last reply to a file", "[FILE]"),
    Command("read", actions.read, "Put a file's text in the prompt", "FILE"),
    Command("editor", actions.open_editor, "Write the prompt in $EDITOR", key="ctrl+g"),
    Command("fold", actions.fold, "Fold or unfold reasoning and long messages", key="ctrl+t"),
    _opening("chips", "See the chips, compiles and timings", "f2"),
    Command("panel", actions.toggle_panel, "Show or hide the panel beside the chat"),
    _opening("inspect", "Look inside a model", "f4", "[MODEL]"),
    _opening("tokens", "See each token's probability, and the prompt", "f5"),
    _opening("sharding", "See and edit the tp_plan", "f6"),
    Command("adapter", experiments.adapter, "Add or switch to an adapter; `off`; `delete NAME`", "[PATH]"),
    Command("compare", experiments.compare, "Answer again with other settings, side by side", "NAME=VALUE"),
    Command("detect", experiments.detect, "Look for a watermark in the reply, or in TEXT", "[TEXT]"),
    _opening("doctor", "Check why the chips can or cannot be used", "f8"),
    _opening("log", "Follow the engine's log", "f9"),
    Command("theme", actions.set_theme, "Switch theme", "[NAME]"),
    Command("reload", actions.reload, "Load a model or adapter whose files have changed", key="ctrl+l"),
    Command("restart", actions.restart, "Restart the engine"),
    Command("detach", actions.detach, "Quit, and leave the engine running"),
    Command("exit", actions.quit_app, "Quit, and free the chips", key="ctrl+q", aliases=("quit",)),
)
BY_NAME = {name: command for command in TABLE for name in (command.name, *command.aliases)}


def is_command(typed: str) -> bool:
    """Return whether the prompt holds a command and not a message.

    A command starts with a slash and a word, so a path such as /etc/hosts is a message. Only /system and /detect may
    span several lines.
    """
    if not re.match(r"/[\w-]+(\s|$)", typed):
        return False
    return "\n" not in typed.strip() or typed.startswith(("/system", "/detect"))


def parse(text: str) -> tuple[Command, str]:
    """Split a command line into its command and its argument. Raise BadInput if there is no such command."""
    name, *rest = text[1:].split(maxsplit=1)
    if name not in BY_NAME:
        hint = nearest(f"/{name}", (f"/{known}" for known in BY_NAME))
        raise BadInput(f"There is no command /{name}.", f"{hint} To send it as a message, start with //.")
    return BY_NAME[name], "".join(rest).strip()


def completions(typed: str, app: App[Any]) -> list[tuple[str, str]]:
    """Return the completions of a partly typed command, each with a short description."""
    if not typed.startswith("/") or "\n" in typed:
        return []
    name, spaced, _ = typed[1:].partition(" ")
    if not spaced:
        offers = [(f"/{command.name}", f"{command.argument}  {command.description}".strip()) for command in TABLE]
    elif name == "think":
        offers = [(f"/think {level}", "") for level in (*FIELDS["thinking"].choices, "default")]
    elif name == "theme":
        offers = [(f"/theme {theme}", "") for theme in app.available_themes]
    else:
        offers = [(f"/set {field.name}", field.description) for field in FIELDS.values()]
        offers += [
            (f"/set {field.name} {choice}", "")
            for field in FIELDS.values()
            for choice in field.choices
            if typed.count(" ") > 1
        ]
    return [(text, description) for text, description in offers if text.startswith(typed)]
