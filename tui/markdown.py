"""Renders Markdown as lines of a given width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from textual.content import Content

from tpuchat.text import unix_newlines, visible
from tpuchat.tui.paint import MUTED, plain

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token
    from markdown_it.tree import SyntaxTreeNode

_FENCE_LINES_AT_ONCE = 80
_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
_FENCE_TOP = "╭─"
_BLANK = Content("")


@cache
def _parser(with_inlines: bool = False) -> MarkdownIt:
    """Return a parser for blocks only, or for inline text too.

    Inline text is parsed separately so that each paragraph can be cached. markdown_it is imported here so that it does
    not delay the first paint.
    """
    from markdown_it import MarkdownIt

    # With html off, <T> stays text. With references off, a line such as `[1]: note` stays visible.
    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("reference")
    # Accept only real URLs as links, so that code such as a[i](x) stays as it was written.
    parser.validateLink = lambda url: url.startswith(("http://", "https://", "mailto:"))  # type: ignore[method-assign]
    return parser if with_inlines else parser.disable("inline", ignoreInvalid=True)


def _tree(tokens: list[Token]) -> SyntaxTreeNode:
    from markdown_it.tree import SyntaxTreeNode

    return SyntaxTreeNode(tokens)


def code_blocks(source: str) -> list[str]:
    """Return the text of each code block, in order."""
    return [token.content for token in _parser().parse(source) if token.type in ("fence", "code_block")]


def starts_code_block(line: Content) -> bool:
    """Return whether a rendered line is the top edge of a code block."""
    return any(span.style == MUTED and line.plain.startswith(_FENCE_TOP, span.start) for span in line.spans)


class Document:
    """Renders Markdown that grows as a reply streams. Finished blocks are cached, so an update costs only the tail."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._frozen_source = ""
        self._frozen: list[Content] = []

    def lines(self, source: str) -> list[Content]:
        source = unix_newlines(source)
        if not source.startswith(self._frozen_source):
            self._frozen_source, self._frozen = "", []
        tail = source[len(self._frozen_source) :]
        blocks = _tree(_parser().parse(tail)).children
        # Keep the last two blocks open, because more text can merge them, as a list's next item does.
        if len(blocks) > 2 and (line_range := blocks[-2].map):
            self._frozen += [*_spaced(blocks[:-2], self.width), _BLANK]
            self._frozen_source += "".join(f"{line}\n" for line in tail.split("\n")[: line_range[0]])
            blocks = blocks[-2:]
        return [*self._frozen, *_spaced(blocks, self.width)]


@lru_cache(maxsize=4096)
def wrap(line: str, width: int, style: str = "") -> Sequence[Content]:
    """Wrap one line of plain text."""
    return plain(line, style).wrap(max(width, 1)) or [_BLANK]


def plain_lines(text: str, width: int, style: str = "") -> list[Content]:
    return [part for line in unix_newlines(text).split("\n") for part in wrap(line, width, style)]


def _spaced(blocks: Sequence[SyntaxTreeNode], width: int) -> Iterator[Content]:
    """Render blocks with a blank line between them."""
    for index, block in enumerate(blocks):
        if index and not blocks[index - 1].hidden:  # A tight list's paragraphs are "hidden".
            yield _BLANK
        yield from _block(block, max(width, 8))


def _block(node: SyntaxTreeNode, width: int) -> Iterator[Content]:
    match node.type:
        case "paragraph":
            yield from _paragraph(node.children[0].content, width, "")
        case "heading":
            yield from _paragraph(node.children[0].content, width, "bold $text-primary")
        case "fence" | "code_block":
            language = node.info.strip().partition(" ")[0]
            lines = node.content.removesuffix("\n").split("\n")
            yield plain(f"{_FENCE_TOP} {language}"[:width], MUTED)
            for start in range(0, len(lines), _FENCE_LINES_AT_ONCE):
                yield from _code("\n".join(lines[start : start + _FENCE_LINES_AT_ONCE]), language, width)
            yield plain("╰─", MUTED)
        case "blockquote":
            yield from (plain("▎ ", MUTED) + line for line in _spaced(node.children, width - 2))
        case "bullet_list" | "ordered_list":
            for item in node.children:
                marker = f"{item.info}{item.markup} " if node.type == "ordered_list" else "• "
                lines_of_item = list(_spaced(item.children, width - len(marker))) or [_BLANK]
                yield plain(marker, "$text-primary") + lines_of_item[0]
                yield from (line.pad_left(len(marker)) for line in lines_of_item[1:])
        case "table":
            yield from _table(node, width)
        case "hr":
            yield plain("─" * width, MUTED)


@lru_cache(maxsize=4096)
def _paragraph(source: str, width: int, style: str) -> Sequence[Content]:
    text = _inline(source)
    return (text.stylize_before(style) if style else text).wrap(width)


@lru_cache(maxsize=4096)
def _inline(source: str) -> Content:
    return _styled(_tree(_parser(with_inlines=True).parseInline(source)))


def _styled(node: SyntaxTreeNode) -> Content:
    if node.type in ("softbreak", "hardbreak"):
        return Content("\n")
    if node.type in ("text", "code_inline"):  # Escape controls after parsing, since an HTML entity can decode to one.
        return plain(node.content, "$text-secondary" if node.type == "code_inline" else "")
    inside = Content("").join(map(_styled, node.children))
    if style := _INLINE_STYLES.get(node.type):
        inside = inside.stylize(style)
    if node.type in ("link", "image"):
        address = str(node.attrs.get("href", node.attrs.get("src")))
        if address != inside.plain:
            return inside + plain(f" ({address})", MUTED)
    return inside


@lru_cache(maxsize=512)
def _code(code: str, language: str, width: int) -> Sequence[Content]:
    from textual.highlight import highlight

    code = visible(code).expandtabs(4)
    coloured = highlight(code + "\n", language=language or "text")
    edge, room = plain("│ ", MUTED), width - 2
    lines = coloured.split("\n", allow_blank=True)
    return [edge + part for line in lines for part in (line.fold(room) if line.cell_length > room else [line])]


def _table(node: SyntaxTreeNode, width: int) -> Iterator[Content]:
    """Render a table, narrowing its widest columns until it fits."""
    rows = [row.children for section in node.children for row in section.children]
    cells = [[_inline(cell.children[0].content) for cell in row] for row in rows]
    widths = [min(max(1, *(cell.cell_length for cell in column)), width) for column in zip(*cells, strict=True)]
    while sum(widths) + 3 * (len(widths) - 1) > width and max(widths) > 2:
        widths[widths.index(max(widths))] -= 1
    right_aligned = ["right" in str(cell.attrs.get("style")) for cell in rows[0]]
    for index, row in enumerate(cells):
        wrapped = [
            (cell if index else cell.stylize("bold")).wrap(column_width)
            for cell, column_width in zip(row, widths, strict=True)
        ]
        for line_number in range(max(map(len, wrapped))):
            parts = [cell[line_number] if line_number < len(cell) else _BLANK for cell in wrapped]
            yield plain(" │ ", MUTED).join(
                (part.pad_left if right else part.pad_right)(column_width - part.cell_length)
                for part, column_width, right in zip(parts, widths, right_aligned, strict=True)
            )
        if index == 0:
            yield plain("─┼─".join("─" * column_width for column_width in widths), MUTED)
