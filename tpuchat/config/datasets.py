"""Reads what is to be scored: a text file, or JSON Lines with `text` or `messages`."""

from pathlib import Path

from tpuchat.config import transcripts
from tpuchat.config.transcripts import Record
from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS
from tpuchat.protocol.queries import Document

MAX_FILE_BYTES = 64 * 1024**2
_SHAPE = 'Write each line as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}.'


def read_documents(path: Path) -> list[Document]:
    return parse_documents(read_text(path, MAX_FILE_BYTES), str(path))


def parse_documents(source: str, name: str) -> list[Document]:
    """Return the records of JSON Lines, or else the whole text as one document. `name` is the file's."""
    if not source.strip():
        raise BadInput(f"{name} is empty.", "Give a text file, or JSON Lines with `text` or `messages`.")
    if not transcripts.holds_records(source, name):
        return [_within_limit(Document(source, name))]
    return [_within_limit(_document(record)) for record in transcripts.json_records(source, name, _SHAPE)]


def _document(record: Record) -> Document:
    """`messages` outranks `text`, which in a record with both is usually the chat as a template rendered it."""
    if transcripts.is_chat(record):
        turns = transcripts.turns_of(record)
        if not any(turn.role == "assistant" for turn in turns):
            cause = f"The chat in {record.where} has no message of the assistant's, so it has nothing to score."
            raise BadInput(cause, "Add the reply, or remove the record.")
        return Document(turns, record.where)
    if (text := transcripts.text_field(record, "text")) is None:
        raise BadInput(transcripts.lacks(record, "`text` or list of `messages`"), _SHAPE)
    return Document(text, record.where)


def _within_limit(document: Document) -> Document:
    if (size := document.characters) > MAX_MESSAGE_CHARACTERS:
        cause = f"There are {size:,} characters in {document.where}, and the limit is {MAX_MESSAGE_CHARACTERS:,}."
        raise BadInput(cause, "Give a part of it, or split it into the records of a JSON Lines file.")
    return document
