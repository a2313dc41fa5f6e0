"""The widgets in the transcript: messages, and the notes between them."""

from dataclasses import dataclass
from typing import Literal

from textual.content import Content
from textual.geometry import Region
from textual.message import Message as Event

from tpuchat.errors import SEE_ACTIVATIONS
from tpuchat.protocol.records import Reply
from tpuchat.session.session import Session
from tpuchat.store.history import Message
from tpuchat.text import format_speed, plural
from tpuchat.tui import markdown
from tpuchat.tui.paint import MUTED, clickable, plain, spread
from tpuchat.tui.widgets.lines import Lines

_LONGEST_UNFOLDED = 16
_THINKING_LINES = 3
_CURSOR_LINES = 8
_ENDINGS = {
    "cancelled": "■ stopped",
    "length": "■ reached max_new_tokens; /continue writes more",
    "context": "■ stopped, because the context is full",
    "stop": "ended at a stop string",
}


class Note(Lines):
    """A notice or an error from the engine or the app, shown between messages."""

    def __init__(self, text: str, level: Literal["notice", "warning", "error"] = "notice") -> None:
        super().__init__()
        self.text, self.level = text, level

    def lay_out(self, width: int) -> list[Content]:
        if self.level == "notice":
            return [*_marked(self.text, "·", MUTED, width), *_link_in(self.text)]
        close = clickable(plain("✕", MUTED), "dismiss")
        mark = "✗" if self.level == "error" else "!"
        first, *rest = _marked(self.text, mark, f"$text-{self.level}", width - close.cell_length - 1)
        return [spread(first, close, width), *rest, *_link_in(self.text)]

    def action_dismiss(self) -> None:
        self.remove()


class MessageView(Lines):
    """Shows one message: its header and text, and for a reply also its notices, reasoning and statistics."""

    @dataclass
    class Picked(Event):
        """The user has clicked a message's header, or with `by` an arrow that steps to one of its siblings."""

        message: Message
        by: int

    def __init__(self, session: Session, message: Message, already_shown: set[str]) -> None:
        """`already_shown` holds the previous reply's notices, which are not repeated."""
        super().__init__(classes=message.role)
        self.message = message
        self.unfolded = False
        self.selection = ""
        self._block: int | None = None
        self._session = session
        self._conversation = session.conversation
        self._already_shown = already_shown
        self._document = markdown.Document(0)

    def lay_out(self, width: int) -> list[Content]:
        reply = self._conversation.reply(self.message)
        if self.message.role != "assistant":
            return [self._header(reply), *self._typed_text(width)]
        if self._document.width != width:
            self._document = markdown.Document(width)
        body = self._document.lines(self.message.content)
        if reply is None:
            return [self._header(reply), *body]
        notices = [
            line
            for text in reply.notices
            if text not in self._already_shown
            for line in _marked(text, "!", "$text-warning", width)
        ]
        return [self._header(reply), *notices, *self._reasoning(reply, width), *body, *self._footer(reply)]

    def action_pick(self, by: int) -> None:
        self.post_message(self.Picked(self.message, by))

    def action_fold(self) -> None:
        self.unfolded = not self.unfolded
        self.redraw()

    def set_cursor(self, label: str, block: int | None) -> None:
        """Show the transcript's cursor on this message or on one of its code blocks. An empty label hides it."""
        self.selection, self._block = label, block
        self.refresh()

    def cursor_region(self) -> Region:
        """Return the region of the transcript to scroll into view: the cursor's line and a few after it."""
        line = self._fence_line() or 0
        return Region(0, self.virtual_region.y + line, 1, min(_CURSOR_LINES, self.virtual_region.height - line))

    def line_at(self, y: int) -> Content:
        line = super().line_at(y)
        if self.selection and y == (self._fence_line() or 0):
            return line + plain(" ") + plain(f" ◀ {self.selection} ", "reverse")
        return line

    def _fence_line(self) -> int | None:
        """Return the first line of the selected code block, or None if no block is selected."""
        if self._block is None:
            return None
        tops = [y for y, line in enumerate(self.lines(self.size.width)) if markdown.starts_code_block(line)]
        return tops[self._block] if self._block < len(tops) else None

    def _header(self, reply: Reply | None) -> Content:
        if self.message.role == "assistant":
            names = self._session.names
            name = (
                names.with_adapter(reply.setup) if reply and reply.setup else names.short(self._conversation.chat.model)
            )
            header = plain(name or "Assistant", "bold $text-accent")
        else:
            header = plain("You" if self.message.role == "user" else "System", "bold $text-primary")
        header, siblings = clickable(header, "pick(0)"), self._conversation.siblings(self.message)
        if len(siblings) == 1:
            return header
        previous, following = clickable(plain(" ‹ ", "bold"), "pick(-1)"), clickable(plain(" › ", "bold"), "pick(1)")
        place = plain(f"{siblings.index(self.message) + 1}/{len(siblings)}", MUTED)
        return Content.assemble(header, " ", previous, place, following)

    def _typed_text(self, width: int) -> list[Content]:
        """Lay out a user or system message as plain text, folded if it is long."""
        text = self.message.content
        lines = markdown.plain_lines(text if self.unfolded else text[: (_LONGEST_UNFOLDED + 1) * width], width)
        if len(lines) <= _LONGEST_UNFOLDED:
            return lines
        if self.unfolded:
            return [*lines, clickable(plain("▴ Fold (Ctrl+T)", MUTED), "fold")]
        size = f"{plural(len(text.splitlines()), 'line')}, {plural(len(text), 'character')}"
        return [*lines[: _LONGEST_UNFOLDED // 2], clickable(plain(f"▸ {size} in all (Ctrl+T unfolds)", MUTED), "fold")]

    def _reasoning(self, reply: Reply, width: int) -> list[Content]:
        """Lay out the reasoning. While it is folded, its last lines show only until the answer begins."""
        if not reply.reasoning:
            return []
        title = f"Reasoning, {plural(len(reply.reasoning.split()), 'word')} (Ctrl+T)"
        shown = []
        if self.unfolded:
            shown = markdown.plain_lines(reply.reasoning, width, f"italic {MUTED}", margin="┊ ")
        elif not reply.text and not reply.finish_reason:
            recent = "\n".join(reply.reasoning.rstrip().rsplit("\n", _THINKING_LINES)[-_THINKING_LINES:])
            shown = markdown.plain_lines(recent, width, f"italic {MUTED}", margin="┊ ")[-_THINKING_LINES:]
        return [clickable(plain(f"{'▾' if self.unfolded else '▸'} {title}", MUTED), "fold"), *shown]

    def _footer(self, reply: Reply) -> list[Content]:
        if self.message in self._session.replies:
            return [] if reply.token_ids else [plain("… waiting for the engine", MUTED)]
        if reply.is_imported:
            return []
        parts = [_ENDINGS.get(reply.finish_reason or "cancelled", ""), plural(len(reply.token_ids), "token")]
        if reply.score is not None:
            parts.append(f"beam score {reply.score:.3f}")
        if reply.sampling.watermark != "off":
            parts.append(f"{reply.sampling.watermark} watermark")
        if speed := reply.timings.decode_tokens_per_s:
            parts.append(format_speed(speed))
        return [plain(" · ".join(filter(None, parts)), MUTED)]


def has_link(text: str) -> bool:
    """Return whether a note with this text gets a link to the Activations screen."""
    return SEE_ACTIVATIONS in text


def _link_in(text: str) -> list[Content]:
    if not has_link(text):
        return []
    link = clickable(plain("▸ Show the activations", "bold"), "app.command('activations')")
    return [(link + plain(" (or press Ctrl+P and type activations)", MUTED)).pad_left(2)]


def _marked(text: str, mark: str, style: str, width: int) -> list[Content]:
    """Wrap text with `mark` before its first line and an indent before the rest."""
    first, *rest = markdown.plain_lines(text, width - 2, style)
    return [plain(f"{mark} ", style) + first, *(line.pad_left(2) for line in rest)]
