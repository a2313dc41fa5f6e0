"""Reads the chats that other tools saved as JSON or JSON Lines. What a chat cannot hold is refused, never dropped."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.protocol.records import Role, Turn
from tpuchat.text import one_line

MAX_FILE_BYTES = 1024**3
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_STARTS_WITH_A_RECORD = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_SHAPE = 'Give a list such as [{"role": "user", "content": "Hello"}].'
_ONLY_TEXT = "Remove it; a chat holds only text and reasoning."
_MOVE_REASONING = "Move it to the assistant's message that it belongs to."
_NOT_SPACE = re.compile(r"\S")
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
_LIST_KEYS = ("messages", "chat_history", "conversations")
_SYSTEM_KEYS = ("system", "system_prompt")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TOOL_KEYS = ("tool_calls", "function_call")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos", "attachments", "files")


class Record(NamedTuple):
    """A JSON value, and its place for error messages, such as "line 58 of chats.jsonl"."""

    value: Any
    where: str


def read_chats(path: Path) -> list[Record]:
    """Return a record for each chat in a file. Its first value tells whether the file holds chats or bare messages."""
    records = list(json_values(read_text(path, MAX_FILE_BYTES), str(path)))
    if not records:
        raise BadInput(f"{path} is empty.", _SHAPE)
    first = records[0].value
    if _messages_of(first) is None:
        return [Record(records, str(path))]
    if len(records) > 1:
        return records
    if isinstance(first, list) and first and _messages_of(first[0]) is not None:
        return [Record(chat, f"chat {number} of {path}") for number, chat in enumerate(first, 1)]
    return [Record(first, str(path))]


def turns_of(chat: Record) -> list[Turn]:
    """Return a chat's turns. A system prompt that is given beside the messages comes first."""
    messages = _messages_of(chat.value)
    if messages is None:
        raise BadInput(f"There is no list of messages in {chat.where}.", _SHAPE)
    # A message that has a line to itself is a record already.
    records = (message if isinstance(message, Record) else Record(message, chat.where) for message in messages)
    turns = [_turn(value, f"Message {number} in {where}") for number, (value, where) in enumerate(records, 1)]
    fields = _fields(chat.value)
    _refuse_tools_and_media(fields, f"The chat in {chat.where}")
    for key in _REASONING_KEYS:
        if isinstance(fields.get(key), str | list) and fields[key]:  # An object here is only a request's setting.
            raise BadInput(f"The chat in {chat.where} has {key} outside its messages.", _MOVE_REASONING)
    prompts = [_text(fields[key], f"The system prompt in {chat.where}") for key in _SYSTEM_KEYS if fields.get(key)]
    if not any(prompts):
        return turns
    if turns and turns[0].role == "system":
        prompts.append(turns.pop(0).content)
    return [Turn("system", _joined(list(dict.fromkeys(prompts)))), *turns]


def is_chat(record: Record) -> bool:
    return _messages_of(record.value) is not None


def text_field(record: Record, name: str) -> str | None:
    """Return the text in one field of an object, or None if it has no such field."""
    value = _fields(record.value).get(name)
    return None if value is None else _text(value, f"The record on {record.where}")


def chat_of_prompt(record: Record) -> Record | None:
    """Return a record's `prompt`, which is a text or a list of messages, as a chat. Return None if it has none."""
    fields = _fields(record.value)
    prompt = record.value if isinstance(record.value, str) else fields.get("prompt")
    if prompt is None:
        return None
    if not (isinstance(prompt, list) and prompt and _is_message(prompt[0])):
        prompt = [{"role": "user", "content": _text(prompt, f"The prompt in {record.where}")}]
    of_the_prompt = {key: value for key, value in fields.items() if key not in _REASONING_KEYS}
    return Record(of_the_prompt | {"messages": prompt}, record.where)


def lacks(record: Record, wanted: str) -> str:
    """Say that a record has none of the `wanted` fields, and which ones it has."""
    fields = record.value if isinstance(record.value, dict) else {}
    names = ", ".join(f"{name} (null)" if value is None else name for name, value in fields.items())
    return f"There is no {wanted} in {record.where}." + (f" It has {one_line(names, 80)}." if names else "")


def model_of(chat: Record) -> str:
    """Return the model named in a file that `transformers chat` saved, or an empty string."""
    model = _fields(_fields(chat.value).get("settings")).get("model_id")
    return model if isinstance(model, str) and model.isprintable() else ""


def read_turns(path: Path) -> list[Turn]:
    """Return the messages of a file that holds exactly one chat."""
    chats = [turns for chat in read_chats(path) if (turns := turns_of(chat))]
    if not chats:
        raise no_messages(path)
    if len(chats) > 1:
        raise BadInput(f"{path} holds {len(chats)} chats.", "Give a file with one.")
    return chats[0]


def no_messages(path: Path) -> BadInput:
    return BadInput(f"{path} holds no messages.", _SHAPE)


def json_values(source: str, path: str, fix: str = _SHAPE, first_line: int = 1) -> Iterator[Record]:
    """Yield every JSON value in a file's text: one for JSON, or one per line for JSON Lines."""
    decoder = json.JSONDecoder()
    line, start, end = first_line, 0, 0
    while found := _NOT_SPACE.search(source, end):
        line, start = line + source.count("\n", start, found.start()), found.start()
        where = f"line {line} of {path}"
        try:
            value, end = decoder.raw_decode(source, start)
        except json.JSONDecodeError as error:
            error_line = first_line + error.lineno - 1
            within = f", in the value that begins on line {line}" if error_line != line else ""
            cause = f"{path} is not JSON at line {error_line}, column {error.colno}{within}: {_reason(error)}."
            raise BadInput(cause, fix) from error
        except RecursionError as error:
            raise BadInput(f"The value on {where} is nested too deeply to be a chat.", fix) from error
        except ValueError as error:
            raise BadInput(f"The value on {where} has a number with too many digits.", "Shorten it.") from error
        yield Record(value, where)


def holds_records(source: str, name: str) -> bool:
    """Whether a file is JSON, by its name or because it begins with an object or a list of them."""
    return name.lower().endswith(_JSON_SUFFIXES) or bool(_STARTS_WITH_A_RECORD.match(source))


def json_records(source: str, path: str, fix: str) -> list[Record]:
    """Return a dataset's records: the lines of JSON Lines, or the items of one array that is not itself a chat."""
    records = list(json_values(source, path, fix))
    items = records[0].value if len(records) == 1 else None
    if isinstance(items, list) and items and not _is_message(items[0]):
        return [Record(item, f"record {number} of {path}") for number, item in enumerate(items, 1)]
    return records


def _reason(error: json.JSONDecodeError) -> str:
    """Return Python's reason as words that can stand alone. Some of them end in "at", to be followed by the place."""
    if error.msg.startswith("Invalid control") and error.doc[error.pos] == "\n":
        return "The line ends inside a string"
    return error.msg.removesuffix(" at").removesuffix(" starting")


def _is_message(value: Any) -> bool:
    return bool(_fields(value).keys() & {"role", "from"})


def _fields(value: Any) -> dict[str, Any]:
    """Return an object's fields that are not null, with their names in lower case. Any other value has none."""
    items = value.items() if isinstance(value, dict) else ()
    return {key.strip().lower(): field for key, field in items if field is not None}


def _messages_of(value: Any) -> list[Any] | None:
    if isinstance(value, list):
        return value
    fields = _fields(value)
    return next((fields[key] for key in _LIST_KEYS if isinstance(fields.get(key), list)), None)


def _turn(message: Any, subject: str) -> Turn:
    if not isinstance(message, dict):
        raise BadInput(f"{subject} is not an object.", _SHAPE)
    fields = _fields(message)
    _refuse_tools_and_media(fields, subject)
    role = _role(fields.get("role", fields.get("from")), subject)
    content = fields.get("content", fields.get("value", fields.get("refusal")))
    thoughts = [_text(fields[key], f"{subject}, in its {key},") for key in _REASONING_KEYS if fields.get(key)]
    if not thoughts and fields.get("reasoning_details"):  # OpenRouter's copy of `reasoning`, in parts.
        thoughts = [_text(fields["reasoning_details"], subject)]
    if content is None and not thoughts:
        raise BadInput(f"{subject} has no content.", _SHAPE)
    if isinstance(content, list):
        thoughts.append(_text([part for part in content if _is_thought(part)], subject))
        content = [part for part in content if not _is_thought(part)]
    text = "" if content is None else _text(content, subject)
    reasoning = _joined(list(dict.fromkeys(thoughts)))  # Some servers repeat it under two names.
    if reasoning and role != "assistant":
        raise BadInput(f"{subject} has reasoning, but its role is {role}.", _MOVE_REASONING)
    return Turn(role, text, reasoning)


def _role(name: Any, subject: str) -> Role:
    fix = "Use system, user or assistant."
    if not isinstance(name, str):
        raise BadInput(f"{subject} has no role.", fix)
    if role := _ROLES.get(name.strip().lower()):
        return role
    raise BadInput(f"{subject} has the role {one_line(name, 40)!r}.", fix)


def _refuse_tools_and_media(fields: dict[str, Any], subject: str) -> None:
    for key, value in fields.items():
        if key in _TOOL_KEYS + _MEDIA_KEYS and value and value != "[]":  # Data sets store some lists as JSON text.
            raise BadInput(f"{subject} has {key}, which cannot be kept.", _ONLY_TEXT)


def _is_thought(part: Any) -> bool:
    return _fields(part).get("type") in ("thinking", "reasoning")


def _text(value: Any, subject: str) -> str:
    """Return a string, or the text of a list of parts, after checking that it can be stored and sent."""
    text = _joined([_part_text(part, subject) for part in value]) if isinstance(value, list) else value
    if not isinstance(text, str):
        raise BadInput(f"{subject} has content that is not text.", "Give a string, or a list of text parts.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise BadInput(f"{subject} has {half}, which is half of a character.", "Remove it or complete it.") from error
    return text


def _part_text(part: Any, subject: str) -> str:
    if isinstance(part, str):
        return part
    fields = _fields(part)
    _refuse_tools_and_media(fields, subject)
    kind = fields.get("type")
    text = next((fields[key] for key in ("thinking", "reasoning", "text", "refusal") if key in fields), None)
    if _is_thought(part) and isinstance(text, list):  # Mistral's thinking is itself a list of text parts.
        pieces: list[Any] = [_fields(piece).get("text") for piece in text]
        text = _joined(pieces) if all(isinstance(piece, str) for piece in pieces) else None
    if not isinstance(text, str):
        what = f"of the type {one_line(kind, 40)!r}" if isinstance(kind, str) else "without text"
        raise BadInput(f"{subject} has a part {what}, which cannot be kept.", _ONLY_TEXT)
    return text


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
