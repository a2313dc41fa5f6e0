"""The base class of everything that opens over the chat."""

from typing import TypeVar

from textual.await_complete import AwaitComplete
from textual.screen import Screen

_Result = TypeVar("_Result")


class Overlay(Screen[_Result]):
    ANSWER_FIRST = ""  # If set, no other screen may take this one's place, and this tells the user what to do first.

    def dismiss(self, result: _Result | None = None) -> AwaitComplete:
        """Close this screen, unless it is already closing.

        Keys that are typed quickly can reach a screen after it has closed. Textual would then close the one below.
        """
        return super().dismiss(result) if self.app.screen is self else AwaitComplete()
