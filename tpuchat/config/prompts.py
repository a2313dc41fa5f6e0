"""Reads a file of prompts: one on each line of a text, or JSON Lines records with `prompt` or `messages`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpuchat.config import transcripts
from tpuchat.config.transcripts import Record
from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Problem, Turn
from tpuchat.text import plural, without_file_name

MAX_FILE_BYTES = 64 * 1024**2
_SHAPE = 'Write each line as {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'
_EITHER_FORM = "Give one prompt on each line, or JSON Lines with `prompt` or `messages`."
_SETTINGS_OF_REQUESTS = {*Sampling.__struct_fields__, "max_tokens", "response_format", "tools"}
_TABLE_SUFFIXES = (".csv", ".tsv")


class Prompt(NamedTuple):
    turns: list[Turn]  # The last one is the user's.
    where: str  # Such as "line 58 of prompts.jsonl".
    had_reply: bool = False  # Whether the record went on to a reply of its own, which has been left out.
    id: object = None  # The record's own, if it has one.
    unused_settings: tuple[str, ...] = ()  # Its fields that look like settings, which a record cannot change.

    @property
    def text(self) -> str:
        return self.turns[-1].content

    @property
    def place(self) -> str:
        """The place without the file's name, such as "line 58"."""
        return without_file_name(self.where)


class BadRecord(NamedTuple):
    """A record that holds no prompt, or a line that is not JSON."""

    problem: Problem
    where: str


def read_prompts(path: Path) -> list[Prompt]:
    return parse_prompts(read_text(path, MAX_FILE_BYTES), str(path))


def parse_prompts(source: str, name: str) -> list[Prompt]:
    """Return at least one prompt, or raise BadInput for the first record that is not one."""
    prompts = []
    for record in parse_records(source, name):
        if isinstance(record, BadRecord):
            raise BadInput.of(record.problem)
        prompts.append(record)
    return prompts


def parse_records(source: str, name: str) -> list[Prompt | BadRecord]:
    """Return at least one record, in the file's order. `name` is the file's. Blank lines are skipped."""
    if not source.strip():
        raise BadInput(f"{name} is empty.", _EITHER_FORM)
    if name.lower().endswith(_TABLE_SUFFIXES):
        raise BadInput(f"{name} is a table, so its header and its columns would be read as prompts.", _EITHER_FORM)
    if transcripts.holds_records(source, name):
        return [record if isinstance(record, BadRecord) else _checked(record) for record in _json_records(source, name)]
    lines = enumerate((line.strip() for line in source.split("\n")), 1)
    return [Prompt([Turn("user", line)], f"line {number} of {name}") for number, line in lines if line]


def notices_of(prompts: list[Prompt]) -> list[str]:
    """Tell the user about any part of the file that is not sent to the model."""
    notices = []
    if count := sum(prompt.had_reply for prompt in prompts):
        notices.append(f"The assistant's last message is left out of {plural(count, 'chat')}.")
    if names := sorted({name for prompt in prompts for name in prompt.unused_settings}):
        notices.append(f"These fields of the records are ignored, since all get the same settings: {', '.join(names)}.")
    return notices


def _json_records(source: str, name: str) -> Sequence[Record | BadRecord]:
    """Parse the file. In JSON Lines a bad line becomes a BadRecord, but in JSON that spans lines it raises BadInput."""
    try:
        return transcripts.json_records(source, name, _SHAPE)
    except BadInput:
        lines = [(number, line) for number, line in enumerate(source.split("\n"), 1) if line.strip()]
        (_, first), (_, last) = lines[0], lines[-1]
        spans_lines = first.strip() in ("{", "[", "[{") or last.strip() in ("}", "]", "}]")
        if spans_lines:
            raise
        return [record for number, line in lines for record in _json_line(line, number, name)]


def _json_line(line: str, number: int, name: str) -> Sequence[Record | BadRecord]:
    try:
        return list(transcripts.json_values(line, name, _SHAPE, first_line=number))
    except BadInput as error:
        return [BadRecord(error.problem, f"line {number} of {name}")]


def _checked(record: Record) -> Prompt | BadRecord:
    try:
        return _prompt(record)
    except BadInput as error:
        return BadRecord(error.problem, record.where)


def _prompt(record: Record) -> Prompt:
    """`messages` outranks `prompt`, which in a record with both is usually just the chat's first message."""
    chat = record if transcripts.is_chat(record) else transcripts.chat_of_prompt(record)
    if chat is None:
        raise BadInput(transcripts.lacks(record, "`prompt` or list of `messages`"), _SHAPE)
    turns = transcripts.turns_of(chat)
    length = len(turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not (turns and turns[-1].role == "user" and turns[-1].content.strip()):
        raise BadInput(f"There is no message of the user's to answer in {record.where}.", _SHAPE)
    fields = record.value if isinstance(record.value, dict) else {}
    unused_settings = tuple(name for name in fields if name in _SETTINGS_OF_REQUESTS)
    return Prompt(turns, record.where, len(turns) < length, fields.get("id"), unused_settings)
