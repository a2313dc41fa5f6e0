"""Reads lists of messages that other tools saved: JSON, JSON Lines, and the files of `transformers chat`."""

import json
from pathlib import Path
from typing import Any

from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.protocol.records import Role, Turn

MAX_FILE_BYTES = 1024**3
_SHAPE = 'Give a list such as [{"role": "user", "content": "Hello"}].'
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_LIST_KEYS = ("messages", "chat_history")


def read_values(path: Path) -> list[Any]:
    """Return every JSON value in a file: one for JSON, or one per line for JSON Lines."""
    source, decoder = read_text(path, MAX_FILE_BYTES), json.JSONDecoder()
    values, position = [], 0
    while True:
        while source[position : position + 1].isspace():
            position += 1
        if position == len(source):
            break
        try:
            value, position = decoder.raw_decode(source, position)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise BadInput(f"{path} is not JSON at {where}: {error.msg}.", _SHAPE) from error
        except RecursionError as error:
            raise BadInput(f"{path} is nested too deeply to be a chat.", _SHAPE) from error
        values.append(value)
    if not values:
        raise BadInput(f"{path} is empty.", _SHAPE)
    return values


def chats_in(values: list[Any], path: Path) -> list[list[Turn]]:
    """Return the chats in a file's values. The values are either the messages of one chat, or a chat each."""
    if len(values) == 1 and isinstance(values[0], list) and values[0] and all(map(_message_list, values[0])):
        values = values[0]  # The file is one JSON list of chats.
    lists = [_message_list(value) for value in values]
    chats = [values] if None in lists else [messages for messages in lists if messages]
    if not chats:
        raise BadInput(f"{path} holds no messages.", _SHAPE)
    return [[_turn(item, f"Message {number} of {path}") for number, item in enumerate(chat, 1)] for chat in chats]


def read_turns(path: Path) -> list[Turn]:
    """Return the messages of a file that holds exactly one chat."""
    chats = chats_in(read_values(path), path)
    if len(chats) > 1:
        raise BadInput(f"{path} holds {len(chats)} chats.", "Give a file with one.")
    return chats[0]


def _message_list(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        value = next((value[key] for key in _LIST_KEYS if key in value), None)
    return value if isinstance(value, list) else None


def _turn(item: Any, where: str) -> Turn:
    if not isinstance(item, dict):
        raise BadInput(f"{where} is not an object.", _SHAPE)
    item = {key.strip().lower(): value for key, value in item.items()}
    if missing := [key for key in ("role", "content") if item.get(key) is None]:
        raise BadInput(f"{where} has no {' or '.join(missing)}.", _SHAPE)
    role, content = _ROLES.get(str(item["role"]).strip().lower()), item["content"]
    if role is None:
        raise BadInput(f"{where} has the role {item['role']!r}.", "Use system, user or assistant.")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadInput(f"{where} has content that is not text.", "Keep only the text; images and tools are not read.")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(content[error.start]):04x}"
        raise BadInput(f"{where} has {half}, which is half of a character.", "Remove it or complete it.") from error
    return Turn(role, content)
