"""Makes every paste arrive as one piece of text, and never as keys.

A terminal puts a marker before and after pasted text. Textual looks for escape sequences between the markers too, so a
pasted log with colours in it would be replayed as keys, including Enter.
"""

import codecs
from collections.abc import Iterable, Iterator
from functools import partial

from textual import events
from textual.app import App
from textual.driver import Driver
from textual.message import Message
from textual.widgets import Input

from tpuchat.text import visible

_START, _END = "\x1b[200~", "\x1b[201~"


class PasteSafeApp(App[None]):
    """An app in which a paste is always text."""

    def get_driver_class(self) -> type[Driver]:
        _replace_textuals_parser()
        return super().get_driver_class()

    async def on_event(self, event: events.Event) -> None:
        """Put a paste for an Input on one line. It would drop all lines but the first, and print control characters."""
        if isinstance(event, events.Paste) and isinstance(self.focused, Input):
            event.text = visible(" ".join(filter(None, event.text.replace("\t", " ").splitlines())))
        await super().on_event(event)


class PasteParser:
    """Takes pastes out of the terminal's input, and leaves the rest to Textual's parser."""

    def __init__(self, debug: bool = False) -> None:
        from textual._xterm_parser import XTermParser

        self._keys = XTermParser(debug)
        self._pasted: list[str] | None = None  # None outside a paste.
        self._last_characters = ""  # A marker may be split between two reads.

    def tick(self) -> Iterable[Message]:
        """Return the keys that have waited long enough to be no part of a sequence, such as Esc."""
        return self._keys.tick()

    def feed(self, data: str) -> Iterator[Message]:
        """Yield the events in the next part of the input. An empty string means that the input has ended."""
        if not data:
            yield from self._keys.feed(data)
        while data:
            is_pasting = self._pasted is not None
            recent = self._last_characters + data
            marker_end = _end_of_paste(recent) if is_pasting else _end_of_first(_START, recent)
            length = marker_end - len(self._last_characters) if marker_end else len(data)
            taken, data = data[:length], data[length:]
            self._last_characters = "" if marker_end else recent[1 - len(_START) :]
            if self._pasted is None:
                yield from self._keys.feed(taken)
                if marker_end:
                    list(self._keys.feed(_END))  # Textual's parser saw the paste begin, so let it end with nothing.
                    self._pasted = []
            else:
                self._pasted.append(taken)
                if marker_end:
                    text, self._pasted = "".join(self._pasted).removesuffix(_END), None
                    yield events.Paste(text.replace("\0", ""))


def _end_of_first(marker: str, text: str) -> int:
    """Return the index after the first `marker` in `text`, or 0 if there is none."""
    return text.index(marker) + len(marker) if marker in text else 0


def _end_of_paste(text: str) -> int:
    """Return the index after the marker that ends this paste, or 0 if there is none.

    tmux passes on an end marker that is in the pasted text itself, so take the last one before any new paste.
    """
    first = _end_of_first(_END, text)
    next_paste = text.find(_START, first)
    return first and text.rindex(_END, 0, next_paste if next_paste >= 0 else None) + len(_END)


def _replace_textuals_parser() -> None:
    """Textual has no public way to do this, so replace two names that its input thread looks up when it starts."""
    from textual.drivers import linux_driver

    lenient_decoder = partial(codecs.getincrementaldecoder("utf-8"), errors="replace")  # A bad byte would crash it.
    vars(linux_driver).update(XTermParser=PasteParser, getincrementaldecoder=lambda encoding: lenient_decoder)
