"""The table of commands. Slash commands, completion, key bindings, the palette and the help are all built from it."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpuchat.errors import BadInput, nearest
from tpuchat.tui import actions, experiments, serving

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
    keywords: str = ""  # Other words that people may search for it by.

    @property
    def needs_argument(self) -> bool:
        return any(not word.startswith("[") for word in self.argument.split())

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.argument}".strip()

    @property
    def key_label(self) -> str:
        return self.key.title()


def _opening(name: str, description: str, key: str, **rest: Any) -> Command:
    """Return the command that opens the screen of the same name."""
    return Command(name, actions.page(name), description, key=key, page=name, **rest)


TABLE = (
    _opening("help", "List every key and command", "f1", keywords="shortcuts"),
    Command("palette", actions.open_palette, "Find a command by what it does", key="ctrl+p"),
    Command("new", actions.new_chat, "Start a new chat", key="ctrl+n", aliases=("clear",), keywords="clear reset"),
    Command(
        "regen",
        actions.regenerate,
        "Regenerate the reply, as a new branch",
        key="ctrl+r",
        aliases=("retry",),
        keywords="retry again",
    ),
    Command("continue", actions.continue_reply, "Continue a reply that was cut short", keywords="finish"),
    Command("edit", actions.edit, "Edit your last message, as a new branch", keywords="change undo"),
    Command("set", actions.set_value, "Change a setting; no value resets it", "NAME [VALUE]"),
    _opening(
        "settings", "See, change and save the settings", "f7", aliases=("show",), keywords="config options sampling"
    ),
    Command("system", actions.set_system, "Set the system prompt; `off` removes it", "[TEXT]", keywords="instructions"),
    Command(
        "think", actions.set_thinking, "Turn reasoning on or off, or set its level", "[LEVEL]", keywords="thinking"
    ),
    Command(
        "model",
        actions.switch_model,
        "Switch model, or browse them",
        argument="[MODEL]",
        key="f3",
        aliases=("models",),
        page="models",
        keywords="change load download hub checkpoint",
    ),
    _opening(
        "history",
        "Search and open saved chats",
        "ctrl+f",
        argument="[TEXT]",
        aliases=("load",),
        keywords="find resume old delete conversation",
    ),
    Command("rename", actions.rename, "Give this chat a title", "TITLE"),
    Command(
        "save",
        actions.save_chat,
        "Export this chat as .md or .json",
        "[FILE]",
        aliases=("export",),
        keywords="markdown conversation",
    ),
    Command("copy", actions.copy, "Copy the last reply, or its Nth code block", "[N]", keywords="clipboard"),
    Command("write", actions.write, "Save the last reply to a file", "[FILE]"),
    Command("read", actions.read, "Put a file's text in the prompt", "FILE", keywords="attach open upload"),
    Command("editor", actions.open_editor, "Write the prompt in $EDITOR", key="ctrl+g", keywords="vim nano emacs"),
    Command(
        "fold",
        actions.fold,
        "Fold or unfold reasoning and long messages",
        key="ctrl+t",
        keywords="expand collapse hide",
    ),
    _opening(
        "chips",
        "See the chips, compiles and timings",
        "f2",
        keywords="memory hbm usage tpu gpu hardware speed latency slow",
    ),
    Command("panel", actions.toggle_panel, "Show or hide the panel beside the chat", keywords="sidebar"),
    _opening(
        "inspect",
        "Look inside a model",
        "f4",
        argument="[MODEL]",
        keywords="architecture layers weights tensors config card",
    ),
    Command(
        "check",
        actions.page("check"),
        "Find what is wrong with a checkpoint",
        "[MODEL]",
        keywords="lint nan broken validate verify",
    ),
    _opening(
        "tokens",
        "See each token's probability, and the prompt",
        "f5",
        keywords="logprobs probabilities alternatives logit lens tokenizer",
    ),
    Command(
        "attention",
        experiments.attention,
        "See what the model looked at for each token",
        keywords="heads layers attend sink heat map",
    ),
    Command(
        "activations",
        actions.page("activations"),
        "Plot each layer's output, and find a NaN",
        "[TEXT]",
        keywords="norm outliers infinity overflow hidden states",
    ),
    Command(
        "score",
        actions.page("score"),
        "Measure loss on a file, a text or this chat",
        "[FILE|TEXT]",
        keywords="perplexity evaluate dataset kl divergence against best checkpoint training run",
    ),
    _opening(
        "sharding",
        "See and edit how the model is sharded",
        "f6",
        keywords="tp_plan tensor parallel override split more fewer chips",
    ),
    Command(
        "adapter",
        experiments.adapter,
        "Add or switch adapters; `off`; `delete NAME`",
        "[PATH]",
        keywords="lora peft finetune",
    ),
    Command(
        "compare",
        experiments.compare,
        "Answer again with other settings, side by side",
        "[FILE] NAME=VALUE",
        keywords="diff two models prompts evaluate",
    ),
    Command(
        "diff",
        actions.page("diff"),
        "See what changed between two checkpoints",
        "[BEFORE] AFTER",
        keywords="weights finetune lora update changes",
    ),
    Command(
        "detect", experiments.detect, "Look for a watermark in the reply, or in TEXT", "[TEXT]", keywords="synthid"
    ),
    Command(
        "serve",
        serving.serve,
        "Serve other programs, and watch their requests",
        "[HOST:PORT|off]",
        keywords="openai api endpoint http server port lm-eval",
    ),
    _opening("doctor", "Check why the chips can or cannot be used", "f8", keywords="diagnose troubleshoot broken busy"),
    _opening("log", "Follow the engine's log", "f9", keywords="errors traceback debug"),
    Command("theme", actions.set_theme, "Switch theme", "[NAME]", keywords="change colours colors dark light mode"),
    Command("reload", actions.reload, "Load a model or adapter whose files have changed", key="ctrl+l"),
    Command("restart", actions.restart, "Restart the engine", keywords="stuck frozen"),
    Command("detach", actions.detach, "Quit, and leave the engine running", keywords="background keep"),
    Command(
        "exit",
        actions.quit_app,
        "Quit, and free the chips",
        key="ctrl+q",
        aliases=("quit",),
        keywords="quit close release",
    ),
)
BY_NAME = {name: command for command in TABLE for name in (command.name, *command.aliases)}


def is_command(typed: str) -> bool:
    """Return whether the prompt holds a command and not a message.

    A command starts with a slash and a word, so a path such as /etc/hosts is a message. Only a command that takes
    any text may span several lines.
    """
    if not re.match(r"/[\w-]+(\s|$)", typed):
        return False
    return "\n" not in typed.strip() or typed.startswith(("/system", "/detect", "/score", "/activations"))


def unescaped(text: str) -> str:
    """Return the message to send. A second slash is dropped only where it keeps the line from being a command."""
    return text[1:] if text.startswith("//") and is_command(text[1:]) else text


def parse(text: str) -> tuple[Command, str]:
    """Split a command line into its command and its argument. Raise BadInput if there is no such command."""
    name, *rest = text[1:].split(maxsplit=1)
    if name not in BY_NAME:
        hint = nearest(f"/{name}", (f"/{known}" for known in BY_NAME), "F1 lists the commands.")
        raise BadInput(f"There is no command /{name}.", f"{hint} To send it as a message, start with //.")
    return BY_NAME[name], "".join(rest).strip()
