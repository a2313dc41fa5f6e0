"""Draws text that grows as a reply streams. An update draws only the last piece again."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from textual.content import Content

from tpuchat.text import unix_newlines
from tpuchat.tui.markdown import code, inline, pieces
from tpuchat.tui.markdown.blocks import QUOTE, Block, Container
from tpuchat.tui.markdown.pieces import Piece, Place
from tpuchat.tui.markdown.tables import Table
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.wrapping import NARROWEST, wrapped

_NARROWEST_DOCUMENT = code.EDGE.cell_length + NARROWEST
_ROOM_FOR_TEXT = 12  # However deeply a block is nested, its margin leaves it this many cells.
_BLANK = Content("")


class _Carry(NamedTuple):
    """What one part of a block hands on to the part in the next piece."""

    unfinished_line: Content = _BLANK  # It is wrapped again together with the text that follows it.
    column_widths: tuple[int, ...] = ()


_NOTHING = _Carry()
_Drawn = tuple[list[Content], _Carry]


class _GrowingText:
    """Keeps the lines of the finished pieces, and those of each block in the last piece until that block changes."""

    def __init__(self, width: int, read: Callable[[str, Place], Piece]) -> None:
        self.width = width
        self._read = read
        self._start_again()

    def _start_again(self) -> None:
        self._source = ""
        self._finished: list[Content] = []
        self._place, self._carry = Place(), _NOTHING
        self._recent: dict[Block, _Drawn] = {}

    def lines(self, source: str) -> list[Content]:
        """Return all of `source` as lines. This is cheap if it begins with the source of the previous call."""
        source = unix_newlines(source)
        if not source.startswith(self._source):
            self._start_again()
        self._source = source
        while True:
            piece = self._read(source, self._place)
            lines, carry = self._draw_piece(piece.blocks)
            if piece.following is None:
                return self._finished + lines
            self._finished += lines
            self._place, self._carry, self._recent = piece.following, carry, {}

    def _draw_piece(self, blocks: list[Block]) -> _Drawn:
        earlier, self._recent = self._recent, {}
        lines: list[Content] = []
        carry = _NOTHING
        for block in blocks:
            drawn = earlier.get(block) or self._draw(block, self._carry if block.continues else _NOTHING)
            self._recent[block] = drawn
            lines += drawn[0]
            carry = drawn[1]
        return lines, carry

    def _draw(self, block: Block, carry: _Carry) -> _Drawn:
        raise NotImplementedError


class PlainText(_GrowingText):
    """Wraps text that is not Markdown, such as reasoning. `margin` goes before each line, within `width`."""

    def __init__(self, width: int, style: str = "", margin: str = "") -> None:
        super().__init__(width, pieces.read_plain)
        self._style, self._margin = style, plain(margin, MUTED)

    def _draw(self, block: Block, carry: _Carry) -> _Drawn:
        lines, carry = _flow(plain(block.text, self._style), block, carry, self.width - self._margin.cell_length)
        return [self._margin + line for line in lines] if self._margin else lines, carry


class Document(_GrowingText):
    """Renders Markdown."""

    def __init__(self, width: int) -> None:
        super().__init__(width, pieces.read_markdown)
        self._highlighter = code.Highlighter()

    def _draw(self, block: Block, carry: _Carry) -> _Drawn:
        """Draw a block with the markers of its quotes and list items to its left."""
        width = max(self.width, _NARROWEST_DOCUMENT)
        outer, inner = [], list(block.containers)
        while inner and sum(len(one.marker) for one in inner) > width - _ROOM_FOR_TEXT:
            outer.append(inner.pop(0))
        lines = [_margin([one for one in inner if not one.is_new])] if block.follows_gap else []
        # An item for which the margin has no room gets a line above the block, so that its number is still shown.
        if crowded_out := [one for one in outer if one.is_new and one.marker != QUOTE]:
            lines += wrapped(_margin(crowded_out, is_first_line=True), width)
        first_margin, margin = _margin(inner, is_first_line=True), _margin(inner)
        body, carry = self._draw_body(block, carry, width - len(margin))
        if inner:
            body = [(margin if index else first_margin) + line for index, line in enumerate(body)]
        return lines + body, carry

    def _draw_body(self, block: Block, carry: _Carry, width: int) -> _Drawn:
        match block.kind:
            case "code":
                return self._draw_code(block, carry, width)
            case "table":
                table = Table(block.text, carry.column_widths)
                return list(table.lines(width)), _Carry(column_widths=table.widths)
            case "rule":
                return [plain("─" * width, MUTED)], _NOTHING
            case "heading":
                return _flow(inline.styled(block.text).stylize_before("bold $text-primary"), block, carry, width)
            case _:
                return _flow(inline.styled(block.text), block, carry, width)

    def _draw_code(self, block: Block, carry: _Carry, width: int) -> _Drawn:
        lines = [] if block.continues else code.top(block.info, width)
        if block.text or carry.unfinished_line:
            coloured = self._highlighter.coloured(block.text.removesuffix("\n"), block.info)
            body, carry = _flow(coloured, block, carry, width - len(code.EDGE))
            lines += (code.EDGE + line for line in body)
        return lines if block.goes_on else [*lines, code.BOTTOM], carry


def code_blocks(source: str) -> list[str]:
    """Return the text of each code block, in order."""
    source = unix_newlines(source)
    found: list[list[str]] = []
    place: Place | None = Place()
    while place:
        blocks, place = pieces.read_markdown(source, place)
        for block in blocks:
            if block.kind == "code" and block.continues:
                found[-1].append(block.text)
            elif block.kind == "code":
                found.append([block.text])
    return ["".join(parts) for parts in found]


def plain_lines(text: str, width: int, style: str = "", margin: str = "") -> list[Content]:
    """Wrap plain text. This is cheap if it begins with the text of the last call that had the same other arguments."""
    return _shared_plain_text(width, style, margin).lines(text)


_shared_plain_text = lru_cache(maxsize=8)(PlainText)


def _flow(text: Content, block: Block, carry: _Carry, width: int) -> _Drawn:
    """Wrap a block's text so that it does not show where a long line was cut."""
    if carry.unfinished_line:
        text = Content("").join([carry.unfinished_line, text])
    lines = wrapped(text, width, at_spaces=block.kind != "code")
    if block.ends_mid_line and len(lines) > 1:
        return lines[:-1], _Carry(unfinished_line=lines[-1])
    return lines, _NOTHING


def _margin(containers: list[Container], is_first_line: bool = False) -> Content:
    def part(container: Container) -> Content:
        if container.marker == QUOTE:
            return plain(QUOTE, MUTED)
        is_shown = container.is_new and is_first_line
        return plain(container.marker, "$text-primary") if is_shown else Content(" " * len(container.marker))

    return Content("").join(map(part, containers))
