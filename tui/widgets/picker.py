"""A list that is steered from outside, so that a box above it can keep the focus."""

from textual.binding import Binding
from textual.widgets import Input, OptionList

LIST_BINDINGS = [
    Binding("up", "move_in_list('cursor_up')", show=False),
    Binding("down", "move_in_list('cursor_down')", show=False),
    Binding("pageup", "move_in_list('page_up')", show=False),
    Binding("pagedown", "move_in_list('page_down')", show=False),
]


class Picker(OptionList, can_focus=False):
    pass


class FilterBox(Input):
    """Leaves Enter, Ctrl+D and Ctrl+X to its screen. Priority bindings would overtake the keys typed before them."""

    BINDINGS = [Binding("ctrl+d", "submit", show=False)]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("submit", "cut")
