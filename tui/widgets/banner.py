"""The box above the prompt that reports a stopped or frozen engine, or files that have changed."""

from textual.content import Content

from tpuchat.session.session import Session
from tpuchat.tui.paint import clickable, plain
from tpuchat.tui.widgets.lines import Lines
from tpuchat.tui.wrapping import wrapped

_MOST_LINES = 9  # The log has the rest of a longer message.


class Banner(Lines):
    """Once dismissed, it stays hidden until there is something new to report, or the user sends a message."""

    DEFAULT_CSS = """
    Banner { display: none; padding: 0 1; border: round $error; }
    Banner.warning { border: round $warning; }
    """

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._dismissed: object = None

    def update(self) -> None:
        engine = self._session.engine
        is_failing = bool(engine.problem or engine.trouble)
        if self._dismissed != self._subject:
            self._dismissed = None
        self.display = bool(is_failing or engine.changed_files) and self._dismissed is None
        if self.display:
            self.set_class(not is_failing, "warning")
            self.redraw()

    def bring_back(self) -> None:
        self._dismissed = None
        self.update()

    def action_dismiss(self) -> None:
        self._dismissed = self._subject
        self.update()

    def lay_out(self, width: int) -> list[Content]:
        engine = self._session.engine
        if trouble := engine.problem or engine.trouble:
            restart = "ends that engine and starts yours" if self._session.client.needs_force else "restarts the engine"
            more = "/check" if engine.problem and engine.problem.bad_input else "F9 log"
            report, keys = plain(f"✗ {trouble}", "$text-error"), f"Ctrl+R {restart} · F3 models · F8 doctor · {more}"
        else:
            names = " and ".join(map(self._session.names.short, engine.changed_files))
            report = plain(f"! The files of {names} have changed, and your next message loads them.", "$text-warning")
            keys = "Ctrl+L loads them now"
        lines = wrapped(report, width)
        if len(lines) > _MOST_LINES:  # The fix comes last, so the lines to leave out are those in the middle.
            lines[_MOST_LINES // 2 : -(_MOST_LINES // 2)] = [plain("… F9 shows all of it", "$text-error")]
        hide = plain("✕" if self._session.replies else "Esc hides", "bold")  # Esc would cancel a waiting reply.
        return [*lines, *wrapped(plain(f"{keys} · ", "bold") + clickable(hide, "dismiss"), width)]

    @property
    def _subject(self) -> object:
        """What the banner is about. The words for a frozen rank are left out, since they change every second."""
        engine = self._session.engine
        return engine.problem, bool(engine.trouble), engine.changed_files
