"""Styles the text inside a block: emphasis, code and links."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from textual.content import Content, Span

from tpuchat.text import visible
from tpuchat.tui.paint import MUTED

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}  # By HTML tag.
_LATEX = frozenset(f"\\{character}" for character in "()[]{},;\\")  # Models write these as maths, not as escapes.


def styled(source: str) -> Content:
    """Return the text with its markup turned into styles."""
    texts, spans, length = [], [], 0
    for text, style in _runs(_sparing_code(_parser().parseInline(source)[0].children or [])):
        text = visible(text).expandtabs(4)  # This comes after parsing, since an HTML entity can decode to a control.
        if text and style:
            spans.append(Span(length, length + len(text), style))
        texts.append(text)
        length += len(text)
    return Content("".join(texts), spans)


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt  # Importing it here keeps it from delaying the first paint.

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            """Accept only real URLs as links, so that code such as a[i](x) stays as it was written."""
            return url.startswith(("http://", "https://", "mailto:"))

        def normalizeLink(self, url: str) -> str:
            return url

        def normalizeLinkText(self, link: str) -> str:
            return link

    # With html off, <T> stays text. Links nested more deeply than this stay text too, which keeps `[[[[` quick.
    parser = Parser("commonmark", {"html": False, "maxNesting": 4}).enable("strikethrough")
    return parser.disable("text_join")  # It would merge each escape into the text, which loses its backslash.


def _sparing_code(tokens: list[Token]) -> list[Token]:
    """Turn emphasis back into text where it is more likely code: the stars of 2*3*4, and the name __init__."""
    opened: list[int] = []
    for index, token in enumerate(tokens):
        if token.type in ("em_open", "strong_open"):
            opened.append(index)
        elif token.type in ("em_close", "strong_close"):
            start = opened.pop()
            before, inside = tokens[start - 1].content[-1:] if start else "", tokens[start + 1].content
            is_dunder = token.markup == "__" and index == start + 2 and inside.isidentifier()
            if is_dunder or re.fullmatch("[A-Za-z0-9]", before):
                for marker in (tokens[start], token):
                    marker.type, marker.tag, marker.content = "text", "", marker.markup
    return tokens


def _runs(tokens: Sequence[Token]) -> Iterator[tuple[str, str]]:
    """Yield each run of text with its style. Emphasis can nest thousands deep, so it is counted, not recursed into."""
    depths = dict.fromkeys(_STYLES, 0)
    links: list[Token] = []
    for index, token in enumerate(tokens):
        if token.tag in depths:
            depths[token.tag] += token.nesting
        style = " ".join(_STYLES[tag] for tag, depth in depths.items() if depth)
        match token.type:
            case "softbreak" | "hardbreak":
                yield "\n", ""
            case "code_inline":
                yield token.content, f"{style} $text-secondary".lstrip()
            case "text_special" if token.markup in _LATEX:
                yield token.markup, style
            case "link_open":
                links.append(token)
            case "link_close":
                yield _destination(links.pop(), label=tokens[index - 1].content), MUTED
            case "image":
                yield token.content, style
                yield _destination(token, label=token.content), MUTED
            case _:
                yield token.content, style


def _destination(link: Token, label: str) -> str:
    """Return the address and the title to show after a link, since a terminal has nothing to hover over."""
    address, title = link.attrs.get("href", link.attrs.get("src")), link.attrs.get("title")
    parts = [str(address)] if address and address != label else []
    parts += [f'"{title}"'] if title else []
    return f" ({' '.join(parts)})" if parts else ""
