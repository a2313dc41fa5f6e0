"""`tpuchat history` lists, searches, exports and imports saved chats."""

import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import click

from tpuchat.cli import arguments, flags, output
from tpuchat.files import write_new
from tpuchat.session import archive, bulk_save, importing
from tpuchat.session.conversation import Conversation
from tpuchat.store import search as searching
from tpuchat.store.history import Chat, History

_limit_flag = click.option("--limit", type=arguments.count, metavar="N", help="At most this many chats")


@click.group("history")
def command() -> None:
    """Manage saved chats. An ID may be shortened to any unique prefix."""


def _history() -> History:
    """Open the history, which is closed when the command ends."""
    return click.get_current_context().with_resource(closing(History()))


def _conversation(chat_id: str) -> Conversation:
    history = _history()
    return Conversation(history, history.chat(chat_id))


def _print_chats(chats: list[tuple[Chat, str | None]], as_json: bool) -> None:
    if as_json:
        fields = ("id", "title", "model", "created_at", "updated_at")
        output.print_json(
            [{name: getattr(chat, name) for name in fields} | {"excerpt": excerpt} for chat, excerpt in chats]
        )
    elif chats:
        output.print_table(
            (
                chat.id,
                time.strftime("%Y-%m-%d %H:%M", time.localtime(chat.updated_at)),
                Path(chat.model).name,
                excerpt or chat.title,
            )
            for chat, excerpt in chats
        )
    else:
        output.note("No chats.")


@command.command("list")
@_limit_flag
@output.json_flag
def list_chats(limit: int | None, as_json: bool) -> None:
    """List chats, most recent first."""
    _print_chats([(chat, None) for chat in _history().chats(limit or -1)], as_json)


@command.command(context_settings={"ignore_unknown_options": True})
@click.argument("text", type=arguments.utf8)
@_limit_flag
@output.json_flag
def search(text: str, limit: int | None, as_json: bool) -> None:
    """Find chats whose messages or title contain TEXT, ignoring case."""
    _print_chats([(hit.chat, hit.excerpt) for hit in searching.search(_history(), text, limit or 2**31)], as_json)


@command.command()
@click.argument("chat_id", metavar="ID")
@output.json_flag
def show(chat_id: str, as_json: bool) -> None:
    """Print a chat."""
    conversation = _conversation(chat_id)
    if as_json:
        output.print_json(archive.to_archive(conversation))
    else:
        output.result(archive.to_markdown(conversation), end="")


@command.command()
@click.argument("chat_id", metavar="ID")
@click.option("-o", "--output", "path", type=flags.FILE, help="A new file to write; .json implies --json")
@output.json_flag
def export(chat_id: str, path: Path | None, as_json: bool) -> None:
    """Export a chat as Markdown, or as JSON with every branch and each reply's settings."""
    if path:
        conversation = _conversation(chat_id)
        write_new(path, archive.to_json(conversation) if as_json else archive.for_file(conversation, path))
    else:
        click.get_current_context().invoke(show, chat_id=chat_id, as_json=as_json)


@command.command("import")
@click.argument("path", metavar="FILE", type=flags.FILE)
@output.json_flag
def import_file(path: Path, as_json: bool) -> None:
    """Import a tpuchat export, messages as JSON or JSON Lines, or a `transformers chat` file."""
    last_line = ""

    def show_progress(line: str) -> None:
        nonlocal last_line
        if line != last_line:
            last_line = line
            with suppress(OSError):  # A terminal that has hung up must not stop the removal of a partial import.
                (output.progress if sys.stderr.isatty() else output.note)(line)

    history = _history()
    output.progress(f"Reading {path}")
    chats = importing.read(path)
    bulk_save.save_all(history, chats, show_progress)
    output.progress("")
    _print_chats([(new.chat, None) for new in chats], as_json)


@command.command()
@click.argument("chat_id", metavar="ID")
@click.argument("title", type=arguments.utf8)
def rename(chat_id: str, title: str) -> None:
    """Give a chat a title."""
    history = _history()
    history.rename(history.chat(chat_id).id, title)


@command.command()
@click.argument("chat_id", metavar="ID")
@output.json_flag
def delete(chat_id: str, as_json: bool) -> None:
    """Delete a chat with all its branches."""
    history = _history()
    chat = history.chat(chat_id)
    history.delete(chat.id)
    if as_json:
        output.print_json({"deleted": chat.id})
    else:
        output.note(f"Deleted {chat.id}: {chat.title}")
