"""Showing a text or a prompt token by token."""

import codecs
from functools import cache, partial
from itertools import accumulate

from tpuchat.engine.text.detokenize import Detokenizer
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.queries import Piece
from tpuchat.protocol.records import Turn


class TokenDecoder:
    """Gives the bytes and the text of each token of long texts, by looking up each id only once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.bytes_of = cache(partial(_bytes_of, vocabulary))

    def texts_of(self, ids: list[int]) -> list[str]:
        """A character that is split over several tokens goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self.bytes_of(id)) for id in ids]


def tokenize(vocabulary: Vocabulary, text: str) -> list[Piece]:
    return explain(vocabulary, vocabulary.tokenizer.encode(text, add_special_tokens=False), [Turn("user", text)])


def bytes_by_id(vocabulary: Vocabulary, count: int) -> list[bytes]:
    """An embedding may have more rows than the tokenizer has tokens. Those have no bytes."""
    known = len(vocabulary.tokenizer)
    return [_bytes_of(vocabulary, id) if id < known else b"" for id in range(count)]


def explain(vocabulary: Vocabulary, ids: list[int], turns: list[Turn]) -> list[Piece]:
    """Describe each token of a prompt, and mark as injected those that the template added to the turns."""
    detokenizer = Detokenizer(vocabulary.tokenizer, ())
    texts = [detokenizer.feed(id) for id in ids]
    if texts:
        texts[-1] += detokenizer.finish(drop_half_character=False)
    whole = "".join(texts)
    written, end = bytearray(len(whole) + 1), len(whole)
    starts = [0, *accumulate(map(len, texts))]
    for turn in reversed(turns):  # From the end, since old turns may have been left out.
        content = turn.content.strip()
        if content and (start := _find_turn(whole, content, end, ids, starts, vocabulary)) >= 0:
            written[start : start + len(content)] = b"\1" * len(content)
            end = start
    return [
        Piece(
            id,
            text,
            _bytes_of(vocabulary, id).hex(" "),
            id in vocabulary.special_ids,
            1 not in written[start : start + max(len(text), 1)],
        )
        for id, text, start in zip(ids, texts, starts, strict=False)
    ]


def _find_turn(whole: str, content: str, end: int, ids: list[int], starts: list[int], vocabulary: Vocabulary) -> int:
    """Find where a turn's content starts in the prompt, searching back from `end`.

    A short content, such as "a", also occurs in the template's own words, so we prefer one before a special token.
    """
    specials = {start for id, start in zip(ids, starts, strict=False) if id in vocabulary.special_ids}
    last = place = whole.rfind(content, 0, end)
    while place >= 0:
        after = place + len(content)
        after += len(whole[after:]) - len(whole[after:].lstrip())
        if after in specials or after == len(whole):
            return place
        place = whole.rfind(content, 0, place + len(content) - 1)
    return last


def _bytes_of(vocabulary: Vocabulary, token_id: int) -> bytes:
    text, spelling = vocabulary.text_of(token_id), vocabulary.tokenizer.convert_ids_to_tokens(token_id) or ""
    if "\ufffd" not in text:
        return text.encode()
    if spelling.startswith("<0x"):
        return bytes.fromhex(spelling[3:5])
    alphabet = _byte_level_alphabet()
    return bytes(alphabet[letter] for letter in spelling) if set(spelling) <= alphabet.keys() else text.encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
