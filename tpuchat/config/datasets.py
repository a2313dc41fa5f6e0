"""Reads what is to be scored: a text file, or JSON Lines with `text` or `messages`."""

import re
from pathlib import Path

from tpuchat.config import transcripts
from tpuchat.config.transcripts import Record
from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS
from tpuchat.protocol.queries import Document
from tpuchat.text import one_line

MAX_FILE_BYTES = 64 * 1024**2
_SHAPE = 'Write each line as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}.'
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_STARTS_WITH_A_RECORD = re.compile(r'\s*\{.{0,4096}"(text|messages|conversations)"\s*:')


def read_documents(path: Path) -> list[Document]:
    return parse_documents(read_text(path, MAX_FILE_BYTES), str(path))


def parse_documents(source: str, name: str) -> list[Document]:
    """Return the records of JSON Lines, or else the whole text as one document. `name` is the file's."""
    if not source.strip():
        raise BadInput(f"{name} is empty.", "Give a text file, or JSON Lines with `text` or `messages`.")
    if not (name.lower().endswith(_JSON_SUFFIXES) or _STARTS_WITH_A_RECORD.match(source)):
        return [_within_limit(Document(source, name))]
    records = list(transcripts.json_values(source, name, _SHAPE))
    if len(records) == 1 and _is_list_of_records(records[0]):
        records = [Record(value, f"record {number} of {name}") for number, value in enumerate(records[0].value, 1)]
    return [_within_limit(_document(record)) for record in records]


def _is_list_of_records(record: Record) -> bool:
    """Tell a JSON array of records from one chat, which is an array of messages."""
    first = record.value[0] if isinstance(record.value, list) and record.value else None
    return isinstance(first, list) or (isinstance(first, dict) and not first.keys() & {"role", "from"})


def _document(record: Record) -> Document:
    """A record that has both is read as a chat, since its `text` is then usually the chat after a template."""
    if transcripts.is_chat(record):
        turns = transcripts.turns_of(record)
        if not any(turn.role == "assistant" for turn in turns):
            cause = f"The chat in {record.where} has no message of the assistant's, so it has nothing to score."
            raise BadInput(cause, "Add the reply, or remove the record.")
        return Document(turns, record.where)
    if (text := transcripts.text_field(record, "text")) is None:
        has = (
            f" It has {one_line(', '.join(record.value), 80)}."
            if isinstance(record.value, dict) and record.value
            else ""
        )
        raise BadInput(f"There is no `text` or list of `messages` in {record.where}.{has}", _SHAPE)
    return Document(text, record.where)


def _within_limit(document: Document) -> Document:
    content = document.content
    size = len(content) if isinstance(content, str) else sum(len(turn.content + turn.reasoning) for turn in content)
    if size > MAX_MESSAGE_CHARACTERS:
        cause = f"There are {size:,} characters in {document.where}, and the limit is {MAX_MESSAGE_CHARACTERS:,}."
        raise BadInput(cause, "Give a part of it, or split it into the records of a JSON Lines file.")
    return document
