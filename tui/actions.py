"""The functions behind the slash commands. Each takes the app and the text that follows the command's name."""

import shlex
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from tpuchat import files
from tpuchat.config import fields, rules, templates
from tpuchat.config.settings import FILE_SETTINGS, Values, remember
from tpuchat.errors import BadInput, nearest
from tpuchat.session import archive
from tpuchat.store.history import Message
from tpuchat.text import plural
from tpuchat.tui import markdown
from tpuchat.tui.screens.dialogs import AskPath, AskText, Choose
from tpuchat.tui.widgets.message import MessageView
from tpuchat.tui.widgets.startup import Startup

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

_DEFAULT = "default"


def page(name: str) -> Callable[["ChatApp", str], Awaitable[None]]:
    """Return an action that opens the screen in `screens/NAME.py`."""

    async def open_page(app: "ChatApp", argument: str) -> None:
        await app.action_show_page(name, argument)

    return open_page


async def open_palette(app: "ChatApp", _: str) -> None:
    await app.action_palette()


async def new_chat(app: "ChatApp", _: str) -> None:
    app.session.chats.new()
    app.chat.back_to_prompt()


async def regenerate(app: "ChatApp", _: str) -> None:
    """Regenerate the selected or last reply. If the engine has stopped or frozen, restart it instead."""
    if app.session.engine.problem or app.session.engine.trouble:
        await restart(app, "")
        return
    app.session.regenerate(app.chat.transcript.selected)
    app.chat.back_to_prompt()


async def continue_reply(app: "ChatApp", _: str) -> None:
    app.session.extend(app.chat.transcript.selected)
    app.chat.back_to_prompt()


async def edit(app: "ChatApp", _: str) -> None:
    app.chat.editing = message = target(app, "user")
    app.chat.prompt.stash()
    app.chat.prompt.put(message.content)
    app.chat.prompt.focus()
    app.chat.show_hints()


async def set_value(app: "ChatApp", argument: str) -> None:
    """Handle `/set NAME VALUE` or `/set NAME=VALUE`. No value resets the setting, and no name opens Settings."""
    if not argument:
        await page("settings")(app, "")
        return
    if "=" in argument.partition(" ")[0]:
        argument = argument.replace("=", " ", 1)
    name, _, typed = argument.partition(" ")
    field, typed = fields.find(name), typed.strip().removeprefix("=").strip()
    value: object = typed or None
    if typed and (field.repeats or field.name == "tp_rules"):
        given = words(typed)
        value = [word.replace("\\n", "\n") for word in given] if field.repeats else rules.from_flags(given)
    elif typed and field.name in FILE_SETTINGS:
        value = str(files.typed_path(typed))
    await change(app, {field.name: value})


async def change(app: "ChatApp", values: Values) -> None:
    """Apply settings, and confirm each one in the chat."""
    if "theme" in values:
        await set_theme(app, values["theme"] or "")
        return
    await app.session.change(values)
    for name, value in values.items():
        shown = "set" if name == "watermark_keys" else value  # The keys are secret.
        if name == "template_args":
            shown = templates.format_arguments(app.session.settings.templating.template_args)
        app.chat.show_note(f"{name} is back to its default." if value is None else f"{name} is now {shown}.")


async def set_thinking(app: "ChatApp", level: str) -> None:
    choices = [*fields.FIELDS["thinking"].choices, _DEFAULT]
    current = app.session.settings.templating.thinking or _DEFAULT
    if level := level or await app.ask(Choose("Thinking", choices, current)):
        await change(app, {"thinking": None if level == _DEFAULT else level})


async def set_system(app: "ChatApp", text: str) -> None:
    if text:
        await app.session.change({"system": "" if text == "off" else text})
    system = app.session.conversation.chat.system
    app.chat.show_note(f"System prompt, from the next reply on: {system}" if system else "There is no system prompt.")


async def switch_model(app: "ChatApp", model: str) -> None:
    await (change(app, {"model": model}) if model else page("models")(app, ""))


async def rename(app: "ChatApp", title: str) -> None:
    chat = app.session.conversation.chat
    if title := title or await app.ask(AskText("Title", chat.title)):
        app.session.chats.rename(chat.id, title)
        app.chat.show_note(f"This chat is now called {title}.")


async def save_chat(app: "ChatApp", name: str) -> None:
    conversation = app.session.conversation
    if name := name or await app.ask(AskPath("Save as (.md or .json)", f"{conversation.chat.id}.md")):
        _write(app, name, archive.for_file(conversation, files.typed_path(name)))


async def copy(app: "ChatApp", number: str) -> None:
    app.copy(_chosen_text(app, number))


async def write(app: "ChatApp", name: str) -> None:
    text = _chosen_text(app, "")
    if name := name or await app.ask(AskPath("Save to the file")):
        _write(app, name, text)


async def read(app: "ChatApp", name: str) -> None:
    if not name:
        raise BadInput("/read needs a file.", "Write /read notes.txt, for example.")
    app.chat.prompt.paste(files.read_text(files.typed_path(name)))


async def open_editor(app: "ChatApp", _: str) -> None:
    from tpuchat.tui.editor import edit_prompt

    edit_prompt(app, app.chat.prompt, on_hangup=app.hang_up)


async def fold(app: "ChatApp", _: str) -> None:
    """Fold or unfold the selected message, or else every message and the steps of the engine's start."""
    transcript = app.chat.transcript
    messages = [transcript.selected] if transcript.selected else app.session.conversation.branch
    views: list[MessageView | Startup] = [*filter(None, map(transcript.view_of, messages))]
    if not transcript.selected:
        views.append(transcript.startup)
    unfolded = not any(view.unfolded for view in views)
    for view in views:
        view.unfolded = unfolded
        view.redraw()


async def toggle_panel(app: "ChatApp", _: str) -> None:
    if not app.chat.has_room_for_panel:
        raise BadInput("The terminal is too narrow for the panel.", "Widen it, or press F2 for the Chips screen.")
    app.chat.wants_panel = not app.chat.wants_panel
    app.chat.on_resize()


async def set_theme(app: "ChatApp", name: str) -> None:
    if name := name or await app.ask(Choose("Theme", list(app.available_themes), app.theme)):
        if name not in app.available_themes:
            raise BadInput(f"There is no theme {name!r}.", nearest(name, app.available_themes))
        app.theme = name
        remember(theme=name)


async def restart(app: "ChatApp", _: str) -> None:
    await app.session.controller.restart()


async def reload(app: "ChatApp", _: str) -> None:
    if not app.session.engine.changed_files:
        raise BadInput("The model's files have not changed.", "/restart starts the engine again in any case.")
    await app.session.controller.reload()


async def detach(app: "ChatApp", _: str) -> None:
    app.keep = True
    app.exit()


async def quit_app(app: "ChatApp", _: str) -> None:
    app.exit()


def target(app: "ChatApp", role: str) -> Message:
    """Return the message that a command acts on: the selected one, or else the last one with this role."""
    of_role = (message for message in reversed(app.session.conversation.branch) if message.role == role)
    if message := app.chat.transcript.selected or next(of_role, None):
        return message
    raise BadInput("This chat has no message for that command yet.", "Send one first.")


def _chosen_text(app: "ChatApp", number: str) -> str:
    """Return the reply's code block with this number, or else the selected code block or the whole reply."""
    content = target(app, "assistant").content
    if not number:
        code = app.chat.transcript.selected_code
        return content if code is None else code
    blocks = markdown.code_blocks(content)
    if not (number.isdecimal() and 1 <= int(number) <= len(blocks)):
        raise BadInput(f"That reply has {plural(len(blocks), 'code block')}.", "Give the number of one, or nothing.")
    return blocks[int(number) - 1]


def _write(app: "ChatApp", name: str, text: str) -> None:
    app.notify(f"Saved {files.write_new(files.typed_path(name), text)}")


def words(text: str) -> list[str]:
    """Split text on white space, keeping quoted parts together. Backslashes and `#` have no special meaning."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError as error:
        raise BadInput(f"{text} has a quote that is not closed.", "Close it.") from error
