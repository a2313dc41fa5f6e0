"""The app ends when it is told to, even while the user's editor is open."""

import os
import signal

import pytest

from tests.support.driving import has_ended, wait_for
from tpuchat import paths

pytestmark = pytest.mark.slow


@pytest.fixture
def editing(terminal, warm, tmp_path, monkeypatch):
    """Return a function that opens the app, and in it an editor that saves once and then waits."""

    def start(setup=":"):
        (tmp_path / "editor").write_text(f'{setup}; echo saved >"$1"; echo "editor $$ waits"; exec tail -f /dev/null')
        monkeypatch.setenv("VISUAL", f"sh {tmp_path}/editor")
        app = terminal.open("--keep")
        terminal.type("draft")
        terminal.sees("draft")
        terminal.type("C-g")
        terminal.sees("waits")
        return app, int(terminal("capture-pane", "-p").split("editor ")[1].split()[0])

    return start


def test_a_hangup_ends_the_app_and_the_editor_and_keeps_what_was_saved(terminal, editing):
    app, editor = editing()
    terminal("kill-session")
    wait_for(lambda: has_ended(app) and has_ended(editor))
    assert paths.draft_file().read_text() == "saved"


def test_sigterm_does_too_even_if_the_editor_ignores_it(editing):
    app, editor = editing("trap '' TERM")
    os.kill(app, signal.SIGTERM)
    wait_for(lambda: has_ended(app) and has_ended(editor))
    assert paths.draft_file().read_text() == "saved"


def test_ctrl_c_ends_only_the_editor(terminal, editing):
    editing()
    terminal.type("C-c")
    terminal.sees("so the prompt is unchanged")
    terminal.type(" goes on")
    terminal.sees("draft goes on")
