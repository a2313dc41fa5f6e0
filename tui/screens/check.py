"""The screen of /check, which is the Inspect screen with its Check tab in front."""

from tpuchat.tui.screens.inspect import CHECK_TAB, InspectScreen


class CheckScreen(InspectScreen):
    FIRST_TAB = CHECK_TAB
