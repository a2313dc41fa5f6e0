"""A paste is always text, and never acts as keys."""

import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st
from textual import events
from textual.drivers import linux_driver
from textual.widgets import Input

from tests.support.driving import has_ended, wait_for
from tests.tui.test_terminal import saved_messages
from tpuchat import paths
from tpuchat.tui.paste import PasteParser, PasteSafeApp

START, END = "\x1b[200~", "\x1b[201~"
COLOURED = "line one \x1b[31mFAILED\x1b[0m tests/x.py\nline two\nline three"
TITLED = "title \x1b]0;T\x07 after\nnext"  # Its bell is Ctrl+G, which opens the editor.


def events_of(*reads):
    parser = PasteParser()
    parsed = [event for data in reads if data for event in parser.feed(data)]
    return [("paste", event.text) if isinstance(event, events.Paste) else event.key for event in parsed]


@given(
    st.lists(st.sampled_from([COLOURED, TITLED, START, "\x1b", "\x1b[201", "\x1b[I", "\r", "\x11", "é"])).map("".join),
    st.integers(1, 20),
)
def test_a_paste_is_one_event_however_it_is_split_into_reads(text, size):
    data = f"a\x1b[A{START}{text}{END}\r{START}again{END}\x1b[B"
    reads = [data[start : start + size] for start in range(0, len(data), size)]
    assert events_of(*reads) == ["a", "up", ("paste", text), "enter", ("paste", "again"), "down"]


def test_an_end_marker_inside_a_paste_does_not_end_it():
    assert events_of(f"{START}a{END}\r/exit\r{END}b") == [("paste", f"a{END}\r/exit\r"), "b"]


def test_a_slow_paste_is_not_cut_short(monkeypatch):
    monkeypatch.setattr("textual.constants.ESCAPE_DELAY", 0)
    parser = PasteParser()
    assert [*parser.feed(f"{START}a\x1b"), *parser.tick()] == []
    assert [event.text for event in parser.feed(f"[0m{END}")] == ["a\x1b[0m"]
    assert [event.key for event in [*parser.feed("\x1b"), *parser.tick()]] == ["escape"]


def test_textuals_input_thread_still_uses_the_names_that_we_replace():
    source = inspect.getsource(PasteSafeApp().driver_class.run_input_thread)
    for use in ("parser = XTermParser(self._debug)", "parser.feed", "parser.tick", 'getincrementaldecoder("utf-8")()'):
        assert use in source
    assert linux_driver.XTermParser is PasteParser


async def test_an_input_gets_every_line_and_no_control_character():
    async with (app := PasteSafeApp()).run_test() as pilot:
        await app.mount(box := Input())
        box.focus()
        await pilot.pause()
        app.post_message(events.Paste(f"\r{TITLED}\r"))
        await pilot.pause()
        assert box.value == "title ␛]0;T␇ after next"


@pytest.mark.slow
def test_pastes_through_tmux_reach_the_prompt_and_an_input_whole(terminal, warm, tmp_path, monkeypatch):
    def paste(data):
        (tmp_path / "pasted").write_bytes(data)
        terminal("load-buffer", tmp_path / "pasted", ";", "paste-buffer", "-p")

    monkeypatch.setenv("VISUAL", f"touch {tmp_path}/editor-opened")
    app = terminal.open("--keep")
    for data in (COLOURED.encode(), TITLED.encode(), b" caf\xe9."):
        paste(data)
    terminal.sees("caf\ufffd.")
    terminal.type("C-f")
    wait_for(lambda: "caf" not in terminal("capture-pane", "-p"))
    paste(TITLED.encode())
    terminal.sees("title ␛]0;T␇ after next")
    terminal("kill-session")
    wait_for(lambda: has_ended(app))
    assert paths.draft_file().read_text() == f"{COLOURED}{TITLED} caf\ufffd."
    assert (saved_messages(), (tmp_path / "editor-opened").exists()) == ([], False)
