"""Draws one weight as a matrix that is cut into the colours of the chips that hold its pieces.

A linear layer is drawn as it is multiplied, with its inputs down the side and its outputs across. `colwise` then cuts
columns and `rowwise` rows, although PyTorch stores the matrix the other way round.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from textual.content import Content

from tpuchat.protocol.records import Cut
from tpuchat.text import plural
from tpuchat.tui.paint import MUTED, chip_colour, plain
from tpuchat.tui.wrapping import wrapped

_OFFSET = 2  # How many columns of a copy show from behind the one in front of it.
_LEAST_PIECE_WIDTH = 3
_TALLEST, _TALLEST_VECTOR = 16, 6


@dataclass(frozen=True)
class Piece:
    ranks: range  # The ranks that hold it. It is empty for the mark that stands for pieces that are left out.
    size: int
    contents: Sequence[str] = ()  # What it holds, from the fullest wording to the shortest.

    @property
    def names(self) -> list[str]:
        """Who holds it, from the fullest wording to the shortest."""
        first, last = self.ranks[0], self.ranks[-1]
        return [f"rank {first}", str(first)] if first == last else [f"ranks {first}-{last}", f"{first}-{last}"]


def draw(cut: Cut, ranks: int, width: int, height: int) -> list[Content]:
    """Return at most `height` lines of at most `width` cells: a caption, and the matrix."""
    if not cut.shape:
        note = plain("This module has no weight of its own. Its rule changes how it runs.", MUTED)
        return wrapped(note, width)[:height]
    is_a_stack = len(cut.shape) == 3 and cut.kind == "experts"
    captions = [plain(caption, MUTED) for caption in _captions(cut, is_a_stack, width)]
    depth = 1 if is_a_stack else 0
    inner_width, inner_height = max(width - 2 * depth, 4), max(height - len(captions) - depth, 1)
    inner_height = min(inner_height, _TALLEST if len(cut.shape) > 1 else _TALLEST_VECTOR)
    pieces = _pieces(cut, ranks)
    if _cuts_rows(cut):
        matrix = _rows(pieces, cut.packed, inner_width, inner_height)
    else:
        matrix = _columns(pieces, cut.packed, inner_width, inner_height)
    if is_a_stack:  # The other experts lie behind the one that is drawn.
        matrix = [line + plain("░░" if y else "  ", MUTED) for y, line in enumerate(matrix)]
        matrix.append(plain("  " + "░" * inner_width, MUTED))
    return [line.truncate(width, ellipsis=True) for line in [*captions, *matrix][:height]]


def _cuts_rows(cut: Cut) -> bool:
    if cut.axis is None or len(cut.shape) == 1:
        return False
    return cut.axis == (0 if cut.kind == "embedding" else len(cut.shape) - 1)


def _captions(cut: Cut, is_a_stack: bool, width: int) -> list[str]:
    if len(cut.shape) == 1:
        return [plural(cut.shape[0], "value")]
    across, down = cut.shape[-2:]
    if cut.kind == "embedding":
        caption = f"↓ {across:,} tokens  → {down:,} values"
    elif cut.kind == "linear":
        caption = f"↓ {down:,} inputs  → {across:,} outputs"
    else:
        caption = f"↓ {down:,} rows  → {across:,} columns"
    if len(caption) > width:
        caption = caption.replace(" inputs", " in").replace(" outputs", " out").replace("  ", " ")
    if not is_a_stack:
        return [caption]
    experts = f"Each of {plural(cut.shape[0], 'expert')}:"
    return [f"{experts}  {caption}"] if len(experts) + len(caption) + 2 <= width else [experts, caption]


def _pieces(cut: Cut, ranks: int) -> list[Piece]:
    if cut.axis is None:
        return [Piece(range(ranks), 1, ["all of it"] if ranks == 1 else ["each holds all of it", "copies"])]
    copies, pieces = ranks // len(cut.sizes), []
    for index, (start, stop) in enumerate(pairwise([0, *accumulate(cut.sizes)])):
        size = (stop - start) // (2 if cut.packed else 1)
        if cut.head_size and start % cut.head_size == stop % cut.head_size == 0:
            contents = _heads(range(start // cut.head_size, stop // cut.head_size), cut.holds_kv_heads)
        else:
            noun = "value" if len(cut.shape) == 1 else "row" if _cuts_rows(cut) else "column"
            contents = [plural(size, noun), plural(size, noun.replace("column", "col")), str(size)]
        if size:
            pieces.append(Piece(range(index * copies, (index + 1) * copies), size, contents))
    return pieces


def _heads(heads: range, are_kv_heads: bool) -> list[str]:
    which = f"head {heads[0]}" if len(heads) == 1 else f"heads {heads[0]}-{heads[-1]}"
    return [f"KV {which}" if are_kv_heads else which, which, plural(len(heads), "head")]


def _at_most(pieces: list[Piece], room: int) -> list[Piece]:
    """Keep the first pieces and the last, with a mark in place of the rest."""
    if len(pieces) <= room:
        return pieces
    mark = Piece(range(0), pieces[0].size)
    return [*pieces[: room - 2], mark, pieces[-1]] if room > 2 else [pieces[0], mark][: max(room, 1)]


def _extents(pieces: list[Piece], room: int) -> list[int]:
    """Share out `room` cells in proportion. Equal pieces get equal shares, so a few cells may be left over."""
    total = sum(piece.size for piece in pieces)
    return [max(piece.size * room // total, 1) for piece in pieces]


def _columns(pieces: list[Piece], packed: bool, width: int, height: int) -> list[Content]:
    if packed:
        half = (width - 2) // 2
        lines = _columns(pieces, False, half, max(height - 1, 1))
        half = lines[0].cell_length
        heading = plain(f"{' gate ':─^{half}}  {' up ':─^{half}}", MUTED)
        return [heading, *(line + plain("  ") + line for line in lines)]
    pieces = _at_most(pieces, (width + 1) // (_LEAST_PIECE_WIDTH + 1) if len(pieces) > 8 else (width + 1) // 2)
    widths = _extents(pieces, width - (len(pieces) - 1))
    blocks = [_block(piece, each, height) for piece, each in zip(pieces, widths, strict=True)]
    return [
        Content.assemble(*(part for cell in line for part in (" ", cell)))[1:] for line in zip(*blocks, strict=True)
    ]


def _rows(pieces: list[Piece], packed: bool, width: int, height: int) -> list[Content]:
    if packed:
        lines = _rows(pieces, False, width - 5, height // 2)
        return [
            plain(f"{name if y == 0 else '':<5}", MUTED) + line
            for name in ("gate", "up")
            for y, line in enumerate(lines)
        ]
    pieces = _at_most(pieces, height)
    # A terminal has too few rows to show a small difference, so only the labels give that.
    each = max(height // len(pieces), 1)
    lines = []
    for piece in pieces:
        *upper, last = _block(piece, width, each, one_line=True)
        lines += [*upper, last.stylize("underline") if piece.ranks else last]  # It parts the pieces with no colour too.
    return lines


def _block(piece: Piece, width: int, height: int, one_line: bool = False) -> list[Content]:
    """Draw a piece as a card with its label in the middle. Other chips' copies are cards that show from behind it."""
    if not piece.ranks:
        mark = "⋮" if one_line else "…"
        return [plain((mark if y == height // 2 else "").center(width), MUTED) for y in range(height)]
    behind = piece.ranks[1 : 1 + min(height // 2, width // (3 * _OFFSET))]
    card_width, card_height = width - _OFFSET * len(behind), height - len(behind)
    if one_line or card_height == 1:
        label = [_first_that_fits([f"{piece.names[0]}: {piece.contents[0]}", *piece.names], card_width)]
    else:
        label = [_first_that_fits(piece.names, card_width), _first_that_fits(piece.contents, card_width)]
    top = (card_height - len(label)) // 2
    front = [""] * top + label + [""] * (card_height - top - len(label))
    lines = []
    for y in range(height):
        # Card 0 is the front one. Each card behind it starts one line higher and a little further right.
        first, last = max(len(behind) - y, 0), min(len(behind), height - 1 - y)
        rank = piece.ranks[first]
        face = front[y - len(behind)].center(card_width) if not first else _tab(rank, card_width)
        edges = (_filled(" " * _OFFSET, piece.ranks[card]) for card in range(first + 1, last + 1))
        line = Content.assemble(" " * _OFFSET * first, _filled(face, rank), *edges)
        lines.append(line.truncate(width, pad=True))
    return lines


def _tab(rank: int, width: int) -> str:
    return _first_that_fits([f" rank {rank}", str(rank)], width).ljust(width)


def _first_that_fits(wordings: Sequence[str], width: int) -> str:
    return next((wording for wording in wordings if len(wording) <= width), "")


def _filled(text: str, rank: int) -> Content:
    return plain(text, f"bold reverse {chip_colour(rank)}")
