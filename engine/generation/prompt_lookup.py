"""Guessing the next few tokens from where the text has run the same way before."""

_MATCH = 3  # Tokens that must agree before a guess is worth a wider step.
_LONGEST_MATCH = 16


class PromptLookup:
    """A miss costs a wider step, so each one makes it wait for a longer match, and each hit for a shorter."""

    def __init__(self, prompt: list[int], size: int) -> None:
        self._size = size
        self._tokens: list[int] = []
        self._places: dict[tuple[int, ...], list[int]] = {}  # What follows each run of _MATCH tokens starts here.
        self._needed = _MATCH + 1
        self.drafted = self.accepted = 0
        for token in prompt:
            self.add(token)

    def add(self, token: int) -> None:
        self._places.setdefault(tuple(self._tokens[-_MATCH:]), []).append(len(self._tokens))
        self._tokens.append(token)

    def propose(self) -> list[int]:
        """Exactly `size` tokens, or none."""
        places = self._places.get(tuple(self._tokens[-_MATCH:]), [])[-8:]
        length, place = max(((self._match_length(place), place) for place in places), default=(0, 0))
        if length < self._needed:
            return []
        following = self._tokens[place : place + self._size]
        return (following * self._size)[: self._size]  # A match near the end is a loop, which goes round again.

    def score(self, accepted: int) -> None:
        self.drafted += self._size
        self.accepted += accepted
        self._needed = max(_MATCH, self._needed - 1) if accepted > 1 else min(_LONGEST_MATCH, self._needed + 2)

    def _match_length(self, place: int) -> int:
        limit = min(place, _LONGEST_MATCH)
        return next((n for n in range(limit) if self._tokens[place - 1 - n] != self._tokens[-1 - n]), limit)
