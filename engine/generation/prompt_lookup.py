"""Prompt lookup: guessing the next few tokens from an earlier place where the text ran the same way."""

_MIN_MATCH = 3  # How many of the latest tokens must have occurred before for a guess to be worth a wider step.
_MAX_MATCH = 16
_PLACES_TRIED = 8


class PromptLookup:
    """A wrong guess wastes time, so after one it waits for a longer match. After a right one, a shorter will do."""

    def __init__(self, ids: list[int], draft_tokens: int) -> None:
        """`ids` is the sequence's own list, which grows as the reply does."""
        self._ids = ids
        self._draft_tokens = draft_tokens
        self._places: dict[tuple[int, ...], list[int]] = {}  # For each run of _MIN_MATCH ids, where it was followed.
        self._indexed = _MIN_MATCH
        self._match_needed = _MIN_MATCH + 1

    def propose(self) -> list[int]:
        """Return exactly `draft_tokens` tokens, or none."""
        ids = self._ids
        for place in range(self._indexed, len(ids)):
            self._places.setdefault(tuple(ids[place - _MIN_MATCH : place]), []).append(place)
            self._indexed = place + 1
        places = self._places.get(tuple(ids[-_MIN_MATCH:]), [])[-_PLACES_TRIED:]
        length, place = max(((self._match_length(place), place) for place in places), default=(0, 0))
        if length < self._match_needed:
            return []
        following = ids[place : place + self._draft_tokens]
        # If the match is so recent that few tokens follow it, the text is in a loop, so the guess repeats them.
        return (following * self._draft_tokens)[: self._draft_tokens]

    def learn(self, accepted: int) -> None:
        """Note how many tokens of the last draft were right."""
        if accepted > 1:
            self._match_needed = max(_MIN_MATCH, self._match_needed - 1)
        else:
            self._match_needed = min(_MAX_MATCH, self._match_needed + 2)

    def _match_length(self, place: int) -> int:
        """How many of the ids before `place` are the same as the latest ones."""
        limit = min(place, _MAX_MATCH)
        return next((n for n in range(limit) if self._ids[place - 1 - n] != self._ids[-1 - n]), limit)
