"""Colours code, and draws the frame around a code block."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from textual.content import Content

from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.wrapping import wrapped

EDGE = plain("│ ", MUTED)
BOTTOM = plain("╰─", MUTED)
_TOP_STYLE = f"not bold {MUTED}"  # Nothing else has this style, so no text can pass for the top of a block.
_LONGEST_COLOURED_LINE = 500
_CPU_SECONDS = 0.25  # Ordinary code takes about a twentieth of this for one piece.


def top(info: str, width: int) -> list[Content]:
    """Return the top edge of a code block, with whatever followed its opening fence."""
    first, *rest = wrapped(plain(info, MUTED), width - 3)
    if first.cell_length > width - 3:
        return [plain("╭─", _TOP_STYLE), *wrapped(plain(info, MUTED), width)]
    return [plain("╭─ ", _TOP_STYLE) + first, *(EDGE + line for line in rest)]


def starts_code_block(line: Content) -> bool:
    """Return whether a rendered line is the top edge of a code block."""
    return any(span.style == _TOP_STYLE for span in line.spans)


class Highlighter:
    """Colours the code of one document, until a lexer fails or is too slow. After that, code stays plain.

    Pygments has hundreds of lexers made of regular expressions, and some of them backtrack for minutes on a short line.
    """

    def __init__(self) -> None:
        self._has_given_up = False

    def coloured(self, source: str, info: str) -> Content:
        code = plain(source)
        language = info.partition(" ")[0].lower()
        has_long_line = any(len(line) > _LONGEST_COLOURED_LINE for line in code.plain.split("\n"))
        can_be_interrupted = threading.current_thread() is threading.main_thread()
        if self._has_given_up or has_long_line or not can_be_interrupted or language not in _languages():
            return code
        from textual.highlight import highlight

        try:
            _load_lexer(language)  # This must not count against the limit.
            with _cpu_limit(_CPU_SECONDS):
                spans = highlight(code.plain, language=language).spans
        except (Exception, _OutOfTime):
            self._has_given_up = True
            return code
        return Content(code.plain, list(spans))  # Take only the colours, since a lexer may change the text.


@cache
def _languages() -> frozenset[str]:
    """Return the names that Pygments knows. For any other name, it would search every installed package."""
    from pygments.lexers import get_all_lexers

    return frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)


@cache
def _load_lexer(language: str) -> None:
    from pygments.lexers import get_lexer_by_name

    get_lexer_by_name(language)


class _OutOfTime(BaseException):
    """Derives from BaseException, so that a lexer's `except Exception` cannot swallow it."""


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Raise _OutOfTime in the block once it has used this much CPU time. Only a signal can interrupt `re`."""

    def interrupt(*_: object) -> None:
        if is_running:
            raise _OutOfTime

    is_running, was_collecting = True, gc.isenabled()
    signal.signal(signal.SIGVTALRM, interrupt)  # It stays installed, because a late signal would end the process.
    gc.disable()  # A full collection could use up the time.
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if was_collecting:
            gc.enable()
