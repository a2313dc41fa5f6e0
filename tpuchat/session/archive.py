"""Exports chats as Markdown or JSON, and imports them. The JSON holds everything needed to reproduce each reply."""

from pathlib import Path
from typing import Any

import msgspec

from tpuchat.config import transcripts
from tpuchat.errors import BadInput
from tpuchat.protocol.records import Reply, Role, Turn
from tpuchat.session.conversation import Conversation
from tpuchat.store.history import Chat, History, Message

FORMAT = 1


class Node(msgspec.Struct, omit_defaults=True):
    """One message in an export, with its reply's record if a model wrote it."""

    id: str
    parent_id: str | None
    role: Role
    content: str
    created_at: float
    reply: Reply | None = None


class Archive(msgspec.Struct, kw_only=True):
    """A chat in the JSON export format. The format is public, so its fields are never renamed."""

    tpuchat_format: int = FORMAT
    id: str
    title: str
    model: str
    system: str | None
    created_at: float
    updated_at: float
    messages: list[Turn]  # The branch that is shown, in the format that other tools read.
    leaf_id: str | None
    tree: list[Node]  # Every branch, parents first.


def to_archive(conversation: Conversation) -> Archive:
    chat = conversation.chat
    system = [Turn("system", chat.system)] if chat.system else []
    return Archive(
        **msgspec.structs.asdict(chat),
        messages=system + [Turn(message.role, message.content) for message in conversation.branch],
        tree=[
            Node(**msgspec.structs.asdict(message), reply=conversation.reply(message))
            for message in conversation.messages
        ],
    )


def to_json(conversation: Conversation) -> str:
    return msgspec.json.format(msgspec.json.encode(to_archive(conversation))).decode() + "\n"


def to_markdown(conversation: Conversation) -> str:
    chat = conversation.chat
    parts = [f"# {chat.title}", *([f"## System\n\n{chat.system}"] if chat.system else [])]
    for message in conversation.branch:
        reply = conversation.reply(message)
        parts.append(f"## {message.role.title()}" + (f" ({reply.setup.model})" if reply and reply.setup else ""))
        if reply and reply.reasoning:
            parts.append(f"<details><summary>Reasoning</summary>\n\n{reply.reasoning}\n\n</details>")
        parts.append(message.content)
        if reply and reply.finish_reason in (None, "cancelled"):
            parts.append("*(stopped)*")
    return "\n\n".join(parts) + "\n"


def import_file(history: History, path: Path) -> list[Chat]:
    """Import all of the file's chats, or none on an error. Each gets a new id, so no saved chat is overwritten."""
    values = transcripts.read_values(path)
    with history.writing():
        if all(isinstance(value, dict) and "tpuchat_format" in value for value in values):
            return [_restore(history, _as_archive(value, path)) for value in values]
        return [_add_turns(history, turns, _model_of(values[0])) for turns in transcripts.chats_in(values, path)]


def _as_archive(value: dict[str, Any], path: Path) -> Archive:
    """Validate one exported chat, including that every parent comes before its children."""
    if value["tpuchat_format"] != FORMAT:
        raise BadInput(f"{path} has format {value['tpuchat_format']!r}, and this reads {FORMAT}.", "Upgrade tpuchat.")
    try:
        archive = msgspec.convert(value, Archive)
        msgspec.json.encode(archive)  # Raises on lone surrogates, which cannot be stored.
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"{path} is a damaged tpuchat export: {error}.", "Export it again.") from error
    known: set[str | None] = {None}
    for node in archive.tree:
        if node.parent_id not in known or node.id in known:
            raise BadInput(f"{path} is a damaged tpuchat export: {node.id} is out of place.", "Export it again.")
        known.add(node.id)
    return archive


def _restore(history: History, archive: Archive) -> Chat:
    """Save an exported chat under new chat and message ids."""
    renamed: dict[str | None, Message] = {}
    for node in archive.tree:
        parent = renamed.get(node.parent_id)
        renamed[node.id] = Message(node.role, node.content, parent.id if parent else None, created_at=node.created_at)
    leaf = renamed.get(archive.leaf_id)
    chat = Chat(title=archive.title, model=archive.model, system=archive.system, created_at=archive.created_at)
    chat.leaf_id = leaf.id if leaf else None
    history.save(chat, list(renamed.values()))
    for node in archive.tree:
        if node.reply:
            history.save_reply(renamed[node.id].id, node.reply)
    return chat


def _add_turns(history: History, turns: list[Turn], model: str) -> Chat:
    conversation = Conversation(history, Chat(model=model))
    if turns[0].role == "system" and len(turns) > 1:
        conversation.chat.system, turns = turns[0].content, turns[1:]
    for turn in turns:
        conversation.add(turn.role, turn.content, conversation.chat.leaf_id)
    conversation.save()
    return conversation.chat


def _model_of(value: object) -> str:
    """Return the model named in a file that `transformers chat` saved, or an empty string."""
    settings = value.get("settings") if isinstance(value, dict) else None
    model = settings.get("model_id") if isinstance(settings, dict) else None
    return model if isinstance(model, str) and model.isprintable() else ""
