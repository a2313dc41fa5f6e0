"""The Doctor screen (F8), which shows the findings of `tpuchat doctor`."""

from textual.app import ComposeResult
from textual.binding import Binding

from tpuchat.client import subcommand
from tpuchat.doctor.findings import MARKS, Finding, Report
from tpuchat.tui.paint import plain, stack
from tpuchat.tui.screens.page import ListPage

_STYLES = {"ok": "bold $text-success", "warning": "bold $text-warning", "error": "bold $text-error"}


class DoctorScreen(ListPage):
    HEADING = "Doctor"
    BINDINGS = [Binding("c", "copy", "Copy the fix"), Binding("r", "examine", "Check again")]

    def body(self) -> ComposeResult:
        self._findings: list[Finding] = []
        self.options.add_class("wrapping")
        yield self.options

    def on_mount(self) -> None:
        self.action_examine()

    def action_examine(self) -> None:
        self.show_status("Examining this host…")
        self.run_in_background(self._examine)

    def action_copy(self) -> None:
        if self._findings and (fix := self._findings[self.options.highlighted or 0].fix):
            self.chat_app.copy(fix)

    async def _examine(self) -> None:
        self._findings = (await subcommand.run(["doctor"], None, Report)).findings
        self.options.set_options(
            stack(
                [
                    plain(f"{MARKS[finding.level]} {finding.subject}  ", _STYLES[finding.level])
                    + plain(finding.message),
                    *([plain(f"  $ {finding.fix}", "$text-secondary")] if finding.fix else []),
                ]
            )
            for finding in self._findings
        )
        self.options.highlighted = 0
        self.show_status()
