"""The Doctor screen (F8), which shows the findings of `tpuchat doctor`."""

from textual.app import ComposeResult

from tpuchat.client import subcommand
from tpuchat.doctor.findings import Report
from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.findings import FindingList


class DoctorScreen(Page):
    HEADING = "Doctor"
    AUTO_FOCUS = "FindingList"

    def body(self) -> ComposeResult:
        yield FindingList(fix_mark="$")

    def on_mount(self) -> None:
        self.action_examine()

    def action_examine(self) -> None:
        self.show_status("Examining this host…")
        self.run_in_background(self._examine)

    async def _examine(self) -> None:
        report = await subcommand.run(["doctor"], None, Report)
        self.query_one(FindingList).show(report.findings)
        self.show_status()
