"""Exports chats as Markdown or JSON. The JSON holds everything needed to reproduce each reply."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from tpuchat.protocol.records import Reply, Turn
from tpuchat.session.conversation import Conversation

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

FORMAT = 1
# These are the HTML blocks of CommonMark that a blank line does not end.
_HTML_BLOCK_ENDS = {
    **{f"<{tag}": f"</{tag}>" for tag in ("pre", "script", "style", "textarea")},
    "<!--": "-->",
    "<![cdata[": "]]>",
    "<?": "?>",
    "<!": ">",
}


class Node(msgspec.Struct, omit_defaults=True):
    """One message in an export, with its reply's record if it has one."""

    id: str
    parent_id: str | None
    role: Literal["system", "user", "assistant"]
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
        **{name: value for name, value in msgspec.structs.asdict(chat).items() if name != "settings"},
        messages=system + _shown_turns(conversation),
        tree=[
            Node(**msgspec.structs.asdict(message), reply=conversation.reply(message))
            for message in conversation.messages
        ],
    )


def _shown_turns(conversation: Conversation) -> list[Turn]:
    """The branch that is shown, with each continuation joined to the message that it continues."""
    turns: list[Turn] = []
    for message in conversation.branch:
        reply = conversation.reply(message)
        start = turns.pop().content if reply and reply.continues and turns else ""
        turns.append(Turn(message.role, start + message.content))
    return turns


def to_json(conversation: Conversation) -> str:
    return msgspec.json.format(msgspec.json.encode(to_archive(conversation))).decode() + "\n"


def to_markdown(conversation: Conversation) -> str:
    chat = conversation.chat
    parts = [f"# {' '.join(chat.title.split())}", *([f"## System\n\n{_closed(chat.system)}"] if chat.system else [])]
    for message in conversation.branch:
        reply = conversation.reply(message)
        parts.append(f"## {message.role.title()}" + (f" ({reply.setup.model})" if reply and reply.setup else ""))
        if reply and reply.reasoning:
            parts.append(f"<details><summary>Reasoning</summary>\n\n{_closed(reply.reasoning)}\n\n</details>")
        parts.append(_closed(message.content))
        if reply and reply.finish_reason in (None, "cancelled"):
            parts += ["*(stopped)*", *map(_closed, reply.notices)]
    return "\n\n".join(parts) + "\n"


def for_file(conversation: Conversation, path: Path) -> str:
    """Return the chat as JSON if the file's name ends in .json, in any case, and otherwise as Markdown."""
    return (to_json if path.name.lower().endswith(".json") else to_markdown)(conversation)


def _closed(text: str) -> str:
    """Return Markdown text with an end added to any code fence or HTML block that would swallow what follows it."""
    if not any(opener in text for opener in ("```", "~~~", "<")):
        return text
    last = _block_parser().parse(f"{text}\n\nThis is a paragraph unless a block is still open.")[-1]
    if last.type == "fence":
        end = last.markup
    elif last.type == "html_block":
        start = last.content.lstrip().lower()
        end = next(end for opener, end in _HTML_BLOCK_ENDS.items() if start.startswith(opener))
    else:
        return text
    return text.removesuffix("\n") + f"\n{end}"


@cache
def _block_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").disable("inline")
