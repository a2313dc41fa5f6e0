"""The list of completions that shows while a command or a path is being typed."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from textual.content import Content

from tpuchat.tui.paint import MUTED, clickable, fit, plain
from tpuchat.tui.widgets.lines import Lines

_MOST_ROWS = 6
_MOST_ENTRIES = 5000  # How much of a folder is read for each key that is typed.


class Offer(NamedTuple):
    text: str  # The whole line, once completed.
    label: str
    description: str = ""


def paths(typed: str, file_suffix: str = "") -> list[Offer]:
    """Offer the entries of a folder that begin as the last part of `typed` does. Hidden ones need their dot."""
    folder, start = typed[: typed.rfind("/") + 1], typed[typed.rfind("/") + 1 :]
    found = []
    with suppress(OSError, ValueError), os.scandir(os.path.expanduser(folder or ".")) as entries:
        for entry in islice(entries, _MOST_ENTRIES):
            name = entry.name
            if not (name.startswith(start) and name.isprintable()) or (name.startswith(".") and not start):
                continue
            if os.path.isdir(entry):
                found.append(f"{name}/")
            elif name.endswith(file_suffix):
                found.append(name)
    return [Offer(folder + name, name) for name in sorted(found)]


class Completions(Lines):
    """As in a shell, Tab first adds what all completions have in common, and then steps through them."""

    DEFAULT_CSS = "Completions { display: none; padding: 0 2; background: $surface; }"
    ALLOW_SELECT = False

    def __init__(self, find: Callable[[str], list[Offer]], put: Callable[[str], None]) -> None:
        """`find` returns the offers for a text, and `put` replaces that text with the completed one."""
        super().__init__()
        self._find, self._put = find, put
        self._offers: list[Offer] = []
        self._index: int | None = None  # Of the offer that Tab has stepped to.

    def update(self, typed: str) -> None:
        if self._index is None or typed != self._offers[self._index].text:
            self._offers, self._index = self._find(typed), None
        self.display = any(offer.text != typed for offer in self._offers)
        self.redraw()

    def complete(self, typed: str, by: int = 1) -> None:
        self.update(typed)
        if not self._offers:
            return
        shared = os.path.commonprefix([offer.text for offer in self._offers])  # noqa: RUF071
        is_whole_word = self._offers[0].text[:-1] == typed and self._offers[0].text[-1] in " ="
        if self._index is None and (is_whole_word or len(shared) > len(typed) or len(self._offers) == 1):
            self._put(self._offers[0].text if is_whole_word else shared)
        else:
            self._index = (min(by, 0) if self._index is None else self._index + by) % len(self._offers)
            self._put(self._offers[self._index].text)

    def action_choose(self, index: int) -> None:
        self._put(self._offers[index].text)

    def lay_out(self, width: int) -> list[Content]:
        first = max((self._index or 0) - _MOST_ROWS + 1, 0)
        shown = self._offers[first : first + _MOST_ROWS]
        label_width = max((len(offer.label) for offer in shown), default=0) + 2
        lines = []
        for index, offer in enumerate(shown, first):
            line = plain(offer.label.ljust(label_width), "bold") + plain(offer.description, MUTED)
            line = fit(line, width).stylize("reverse") if index == self._index else fit(line, width)
            lines.append(clickable(line, f"choose({index})"))
        if more := len(self._offers) - len(shown):
            lines.append(plain(f"{more} more. Tab steps through them.", MUTED))
        return lines
