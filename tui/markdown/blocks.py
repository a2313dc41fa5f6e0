"""Parses Markdown into a flat list of blocks, each of which knows the quotes and list items that it is in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.token import Token

Kind = Literal["paragraph", "heading", "code", "table", "rule", "plain"]
QUOTE = "▎ "
_DEEPEST = 40  # A quote takes one level and a list takes two. Whatever is deeper is shown as it was typed.
_MOST_COLUMNS = 32  # A wider table is shown as it was typed.


class Container(NamedTuple):
    """A quote or a list item."""

    marker: str  # What is drawn to the left of its first line.
    is_new: bool  # Whether the block is the first thing in it.


class Block(NamedTuple):
    """A block with no other block inside it, or the part of such a block that is in one piece."""

    kind: Kind
    text: str
    containers: tuple[Container, ...] = ()  # Outermost first.
    info: str = ""  # What follows the opening fence of a code block.
    follows_gap: bool = False  # Whether a blank line is drawn before it.
    continues: bool = False  # Whether it began in the piece before.
    goes_on: bool = False  # Whether the next piece continues it.
    ends_mid_line: bool = False  # Whether the next piece continues its last line.


@dataclass
class Parsed:
    """A block, and where it is in the source. Lines are counted from 0."""

    block: Block
    start: int  # The line on which the block begins, or else the first container that begins with it.
    text_start: int  # The line that is the first of `block.text`.
    end: int
    container_lines: dict[int, str]  # Short lines that open the same containers, by the lines that they stand for.
    opening_lines: dict[int, str]  # The same for the block itself. It is empty if no line can be added to the block.


@dataclass
class _Open:
    """A quote, a list or a list item that has been opened and not yet closed."""

    token: Token
    line: int
    is_new: bool = True


def parse(source: str) -> list[Parsed]:
    lines = source.split("\n")
    prefixes: dict[tuple[int, int], str] = {}
    tokens = _parser().parse(source, {"prefixes": prefixes})
    parsed: list[Parsed] = []
    stack: list[_Open] = []

    def add(token: Token, block: Block, text_start: int, opening_lines: dict[int, str]) -> None:
        line, end = token.map or (0, 0)
        start = next((one.line for one in stack if one.is_new), line)
        drawn = [one for one in stack if _marker(one.token)]
        block = block._replace(
            containers=tuple(Container(_marker(one.token), one.is_new) for one in drawn),
            follows_gap=bool(parsed) and _follows_gap(stack, line_before=lines[start - 1]),
        )
        # An empty heading fills each container, because the line after a heading is never a part of it.
        fillers = {one.line: prefixes.get((one.line, one.token.level + 1), f"{lines[one.line]} ") for one in drawn}
        container_lines = {number: f"{prefix}#" for number, prefix in fillers.items()}
        parsed.append(Parsed(block, start, text_start, end, container_lines, opening_lines))
        for one in stack:
            one.is_new = False

    for index, token in enumerate(tokens):
        line, end = token.map or (0, 0)
        like_first_line = {line: prefixes.get((line, token.level), "") + "x"}
        match token.type:
            case "blockquote_open" | "bullet_list_open" | "ordered_list_open" | "list_item_open":
                stack.append(_Open(token, line))
            case "blockquote_close" | "bullet_list_close" | "ordered_list_close" | "list_item_close":
                if stack[-1].is_new:  # It is empty, but its marker must still be drawn.
                    add(stack[-1].token, Block("paragraph", ""), stack[-1].line, {})
                    parsed[-1].container_lines[stack[-1].line] = lines[stack[-1].line]  # A blank line ends it.
                stack.pop()
            case "paragraph_open":
                add(token, Block("paragraph", tokens[index + 1].content), line, like_first_line)
            case "heading_open":
                add(token, Block("heading", tokens[index + 1].content), line, {})
            case "code_block":
                add(token, Block("code", token.content), line, like_first_line)
            case "fence":
                line_count = len(token.content.removesuffix("\n").split("\n")) if token.content else 0
                is_closed = line + 1 + line_count < end
                block = Block("code", token.content, info=token.info.strip())
                opening = lines[line].replace("|", " ")  # With a pipe, a later line could make it a table's header.
                add(token, block, line + 1, {} if is_closed else {line: opening})
            case "table":
                add(token, Block("table", token.content), line, {line: lines[line], line + 1: lines[line + 1]})
            case "hr":
                add(token, Block("rule", ""), line, {})
    return parsed


def is_blank(line: str) -> bool:
    """Return whether a line is empty, apart from the markers of the quotes that it is in."""
    return not line.strip(" \t>")


def _marker(token: Token) -> str:
    if token.type == "list_item_open":
        return f"{token.info}{token.markup} " if token.info else "• "
    return QUOTE if token.type == "blockquote_open" else ""


def _follows_gap(stack: list[_Open], line_before: str) -> bool:
    """Blocks have a blank line between them. List items have none, and the blocks in one are spaced as typed."""
    parent = next((one.token.type for one in reversed(stack) if not one.is_new), "")
    return is_blank(line_before) if parent == "list_item_open" else not parent.endswith("list_open")


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt  # Importing it here keeps it from delaying the first paint.

    # With html off, <div> stays text. With references off, a line such as `[1]: note` stays visible. markdown-it drops
    # all the text that follows once it reaches maxNesting, so `_before_each_block` keeps it from getting there.
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 2 * _DEEPEST}).enable("table")
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    parser.block.ruler.before("table", "before_each_block", _before_each_block)
    return parser.disable(["reference", "inline", "text_join"])


def _before_each_block(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Record the markers and the indent to the left of a block. If it is nested too deeply, read it as a paragraph."""
    from markdown_it.rules_block import paragraph

    text_start = state.bMarks[line] + state.tShift[line]
    state.env["prefixes"][line, state.level] = state.src[state.src.rfind("\n", 0, text_start) + 1 : text_start]
    return state.level >= _DEEPEST and paragraph(state, line, end, silent)


def _table(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Let markdown-it find a table, but keep its rows as they were typed, because it drops any extra cells."""
    from markdown_it.rules_block import table

    def row(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    token_count = len(state.tokens)
    if row(line).count("|") > _MOST_COLUMNS + 1 or not table(state, line, end, silent):
        return False
    if not silent:
        del state.tokens[token_count:]
        token = state.push("table", "table", 0)
        token.map, token.content = [line, state.line], "\n".join(map(row, range(line, state.line)))
    return True
