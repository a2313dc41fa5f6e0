"""The `text_offset` of a completion's logprobs, which says at which character of the text each token begins."""

from collections.abc import Iterable


def in_prompt(prompt: str, tokens: Iterable[bytes]) -> list[int]:
    """Return the offsets of a prompt's tokens. One that is not in the text, such as a BOS, takes no room in it."""
    text, offsets = prompt.encode(), []
    byte_offset = character_offset = 0
    for token in tokens:
        offsets.append(character_offset)
        spellings = (token, token.lstrip(), b" " + token)  # Tokenizers add a space to a first word, or drop spaces.
        found = next((one for one in spellings if text.startswith(one, byte_offset)), b"")
        byte_offset += len(found)
        character_offset += _characters_in(found)
    return offsets


class ReplyOffsets:
    """Gives the offsets of one reply's tokens, as they come."""

    def __init__(self, start: int) -> None:
        self._next = start

    def advance(self, tokens: Iterable[bytes]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._next)
            self._next += _characters_in(token)
        return offsets


def _characters_in(data: bytes) -> int:
    """Count the characters that begin in these UTF-8 bytes. A character's later bytes look like 10xxxxxx."""
    return sum(byte >> 6 != 0b10 for byte in data)
