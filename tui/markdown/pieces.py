"""Cuts text into pieces of limited size, and reads the blocks of one piece at a time.

A piece ends between two blocks if it can, which leaves no trace. A block that is larger than a piece is cut between two
lines, and a line that is larger than a piece is cut between two words. Those places depend only on the block itself.
So a finished piece never changes as a reply grows, and a reply looks the same whether it was streamed or drawn at once.
"""

from typing import NamedTuple

from tpuchat.tui.markdown import blocks
from tpuchat.tui.markdown.blocks import Block, Parsed

MOST_CHARACTERS = 4000
MOST_LINES = 80


class Place(NamedTuple):
    """Where a piece begins, and what it needs to know about the text before it."""

    offset: int = 0
    context: tuple[str, ...] = ()  # A few lines that leave the parser in the same state as all the text before does.
    is_in_block: bool = False  # Whether the context ends inside a block that this piece may continue.
    rest_of_line: Block | None = None  # If the piece begins in the middle of a line, how to draw the rest of that line.


class Piece(NamedTuple):
    blocks: list[Block]
    following: Place | None  # None for the last piece, which can still change.


def read_plain(source: str, place: Place) -> Piece:
    """Read one piece of text that is not Markdown."""
    text, is_last = _window(source, place.offset)
    block = Block("plain", text.removesuffix("\n") if not is_last else text, continues=True)
    if is_last:
        return Piece([block], None)
    return Piece([block._replace(ends_mid_line=not text.endswith("\n"))], Place(place.offset + len(text)))


def read_markdown(source: str, place: Place) -> Piece:
    """Read one piece of Markdown."""
    text, is_last = _window(source, place.offset)
    if place.rest_of_line:
        return _read_rest_of_line(text, is_last, place, place.rest_of_line)
    whole = "".join(f"{line}\n" for line in place.context) + text
    parsed = blocks.parse(whole)
    lines, first_line = whole.removesuffix("\n").split("\n"), len(place.context)
    # The last block may be unfinished, so it waits. At the end of the text, it may yet join the one before.
    waiting = 2 if is_last else 1
    if len(parsed) >= waiting and (cut := parsed[-waiting].start) > first_line:
        finished = parsed[:-waiting]
        offset = place.offset + sum(len(line) + 1 for line in lines[first_line:cut])
        return Piece(_new_blocks(finished, place), Place(offset, _context_after(finished, lines[cut - 1])))
    if is_last:
        return Piece(_new_blocks(parsed, place), None)

    found, offset = _new_blocks(parsed, place), place.offset + len(text)
    last = parsed[-1] if found and parsed[-1].end >= len(lines) else None
    if last and last.opening_lines:
        following = Place(offset, tuple((last.container_lines | last.opening_lines).values()), is_in_block=True)
        found[-1] = found[-1]._replace(goes_on=True)
    else:
        following = Place(offset, _context_after(parsed, lines[-1]))
    if text.endswith("\n"):
        return Piece(found, following)

    rest = Block("paragraph", "", continues=True)
    if last:
        rest = rest._replace(containers=tuple(one._replace(is_new=False) for one in last.block.containers))
        is_code = last.block.kind == "code" and last.opening_lines and last.text_start < len(lines)
        if is_code or last.block.kind in ("paragraph", "heading"):
            found[-1] = found[-1]._replace(text=found[-1].text.removesuffix("\n"), ends_mid_line=True)
            rest = rest._replace(kind=last.block.kind)
    return Piece(found, following._replace(rest_of_line=rest))


def _window(source: str, start: int) -> tuple[str, bool]:
    """Return the text that the piece at `start` may use, and whether that is all of the remaining text."""
    text = source[start : start + MOST_CHARACTERS]
    *lines, unfinished_line = text.split("\n", MOST_LINES)
    if len(text) < MOST_CHARACTERS and len(lines) < MOST_LINES:
        return text, True
    if lines:
        return text[: len(text) - len(unfinished_line)], False
    # Emphasis that spans a cut is shown as typed, and it is least likely to span the end of a sentence.
    half = len(text) // 2
    cut = text.rfind(". ", half) + 1 or max(text.rfind(" ", half), 0) or len(text)
    return text[:cut], False


def _read_rest_of_line(text: str, is_last: bool, place: Place, like: Block) -> Piece:
    line, newline, _ = text.partition("\n")
    block = like._replace(text=line + newline if like.kind == "code" else line)
    if is_last and not newline:
        return Piece([block], None)
    following = place._replace(offset=place.offset + len(line + newline), rest_of_line=None if newline else like)
    return Piece([block._replace(goes_on=True, ends_mid_line=not newline)], following)


def _new_blocks(parsed: list[Parsed], place: Place) -> list[Block]:
    """Return the blocks without the lines that came from the context."""
    first_line = len(place.context)
    found = [one.block for one in parsed if one.start >= first_line]
    last = next((one for one in reversed(parsed) if one.start < first_line), None)
    if last and (place.is_in_block or last.end > first_line):
        text = last.block.text
        if last.block.kind != "table":  # The rest of a table needs the header to be laid out.
            text = "\n".join(text.split("\n")[max(first_line - last.text_start, 0) :])
        containers = tuple(one._replace(is_new=False) for one in last.block.containers)
        block = last.block._replace(text=text, containers=containers, follows_gap=False, continues=place.is_in_block)
        if text or (block.kind == "code" and block.continues):  # Code still needs its bottom edge.
            found.insert(0, block)
    return found


def _context_after(parsed: list[Parsed], last_line: str) -> tuple[str, ...]:
    """Return lines that open the containers of the last block, and leave the block itself closed."""
    if not parsed:
        return ()
    lines = tuple(parsed[-1].container_lines.values()) or ("#",)
    return (*lines, last_line) if blocks.is_blank(last_line) else lines
