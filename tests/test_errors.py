"""Errors suggest a name only when it is close, and always say what to do."""

import pytest

from tests.support.driving import refusal
from tpuchat.config import fields
from tpuchat.errors import nearest
from tpuchat.tui import commands

COMMANDS = ["/set", "/sharding", "/thinking", "/theme", "/rename", "/save"]


@pytest.mark.parametrize(
    ("typed", "meant"), [("/sett", "/set"), ("/think", "/thinking"), ("/SAVE", "/save"), ("/shar", "/sharding")]
)
def test_a_close_name_is_suggested(typed, meant):
    assert nearest(typed, COMMANDS, "See /help.") == f"The nearest valid one is {meant}."


@pytest.mark.parametrize("typed", ["/image", "/x", ""])
def test_a_distant_name_is_not(typed):
    assert nearest(typed, COMMANDS, "See /help.") == "See /help."


def test_with_no_close_name_the_fix_says_what_there_is():
    assert nearest("solarized", ["light", "dark"]) == "Choose from dark, light."
    assert nearest("x", map(str, range(100))).endswith(" and 76 more.")
    assert nearest("x", []) == ""
    assert "lists the settings" in refusal(fields.find, "colour")
    assert "F1 lists the commands." in refusal(commands.parse, "/image cat.png")
