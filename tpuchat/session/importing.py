"""Turns a tpuchat export, or the chats of another tool, into new chats. Nothing here touches the history."""

from pathlib import Path

import msgspec

from tpuchat.config import transcripts
from tpuchat.config.transcripts import Record
from tpuchat.errors import BadInput, summarize
from tpuchat.protocol.records import Turn
from tpuchat.session.archive import FORMAT, Archive
from tpuchat.session.bulk_save import NewChat
from tpuchat.session.conversation import TITLE_LENGTH
from tpuchat.store.history import Chat, Message
from tpuchat.text import one_line


def read(path: Path) -> list[NewChat]:
    """Validate a whole file and return its chats. They get new ids, so that no saved chat is overwritten."""
    chats = []
    for record in transcripts.read_chats(path):
        if isinstance(record.value, dict) and "tpuchat_format" in record.value:
            chats.append(_from_archive(_as_archive(record)))
        elif turns := transcripts.turns_of(record):
            chats.append(_from_turns(turns, transcripts.model_of(record)))
    if not chats:
        raise transcripts.no_messages(path)
    return chats


def _as_archive(record: Record) -> Archive:
    """Validate one exported chat, including that every parent comes before its children."""
    subject, version = f"The tpuchat export in {record.where}", record.value["tpuchat_format"]
    if isinstance(version, int) and version != FORMAT:
        raise BadInput(f"{subject} has format {version}, and this reads {FORMAT}.", "Upgrade tpuchat.")
    try:
        # The round trip finds what could not be stored and read back, such as a lone surrogate or NaN.
        archive = msgspec.json.decode(msgspec.json.encode(msgspec.convert(record.value, Archive)), type=Archive)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(f"{subject} is damaged: {summarize(error)}.", "Export it again.") from error
    known: set[str | None] = {None}
    for node in archive.tree:
        if node.parent_id not in known or node.id in known:
            raise BadInput(f"{subject} is damaged: {node.id} is out of place.", "Export it again.")
        known.add(node.id)
    return archive


def _from_archive(archive: Archive) -> NewChat:
    new = NewChat(Chat(title=archive.title, model=archive.model, system=archive.system, created_at=archive.created_at))
    new_ids: dict[str | None, str] = {}
    for node in archive.tree:
        message = Message(node.role, node.content, new_ids.get(node.parent_id), created_at=node.created_at)
        new_ids[node.id] = message.id
        new.messages.append((message, node.reply))
    new.chat.leaf_id = new_ids.get(archive.leaf_id)
    return new


def _from_turns(turns: list[Turn], model: str) -> NewChat:
    titles = (one_line(turn.content, TITLE_LENGTH) for turn in turns if turn.role == "user")
    new = NewChat(Chat(title=next(filter(None, titles), ""), model=model))
    if turns[0].role == "system" and len(turns) > 1:
        new.chat.system, turns = turns[0].content, turns[1:]
    for turn in turns:
        message = Message(turn.role, turn.content, new.chat.leaf_id)
        new.messages.append((message, turn.as_reply() if turn.reasoning else None))
        new.chat.leaf_id = message.id
    return new
