"""A list and a filter box that work together: the box keeps the focus, and the parent forwards arrow keys."""

from textual.binding import Binding
from textual.widgets import Input, OptionList

LIST_BINDINGS = [
    Binding("up", "move_in_list('cursor_up')", show=False),
    Binding("down", "move_in_list('cursor_down')", show=False),
    Binding("pageup", "move_in_list('page_up')", show=False),
    Binding("pagedown", "move_in_list('page_down')", show=False),
]


class Picker(OptionList, can_focus=False):
    """A list that never takes the focus. Its parent moves the cursor through LIST_BINDINGS."""


class FilterBox(Input):
    """A text input that passes Enter and Ctrl+X on to its screen.

    Priority bindings on the screen would not do, because they can run before letters that were typed earlier.
    """

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """A binding that is disabled here lets its key bubble up."""
        return action not in ("submit", "cut")
