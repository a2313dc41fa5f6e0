"""The Inspect screen (F4), which shows the output of `tpuchat inspect` and of `tpuchat check`."""

import json
from collections import Counter

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static, TabbedContent, TabPane

from tpuchat import logs
from tpuchat.client import subcommand
from tpuchat.doctor.findings import CheckReport
from tpuchat.errors import BadInput
from tpuchat.protocol.description import Description
from tpuchat.text import plural
from tpuchat.tui import markdown
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.screens.page import TabbedPage
from tpuchat.tui.widgets.findings import FindingList
from tpuchat.tui.widgets.lines import Lines
from tpuchat.tui.widgets.model_summary import ModelSummary
from tpuchat.tui.widgets.modules import ModuleTree

CHECK_TAB = "check"
_TEXTS = {"config": "Config", "generation": "Generation", "template": "Template", "card": "Card"}


class InspectScreen(TabbedPage):
    HEADING = "Inspect"
    FIRST_TAB = ""

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._has_read = self._has_checked = False

    def body(self) -> ComposeResult:
        with TabbedContent(initial=self.FIRST_TAB):
            with TabPane("Summary"):
                yield VerticalScroll(ModelSummary())
            with TabPane("Modules"):
                yield ModuleTree(self)
            for name, title in _TEXTS.items():
                with TabPane(title):
                    yield VerticalScroll(_Text(id=name))
            with TabPane("Check", id=CHECK_TAB):
                yield Static(id="verdict")
                yield FindingList(fix_mark="→")

    def on_tabbed_content_tab_activated(self, event: TabbedContent.TabActivated) -> None:
        """Run each command when its tab is first shown, since checking reads every weight."""
        is_check = event.pane.id == CHECK_TAB
        self.set_class(is_check, "checking")
        if is_check and not self._has_checked:
            self._has_checked = True
            self.action_examine()
        elif not is_check and not self._has_read:
            self._has_read = True
            self.run_in_background(self._read)

    def action_examine(self) -> None:
        self.run_in_background(self._check, group=CHECK_TAB)

    def _subject(self) -> tuple[str, list[str]]:
        """Return the model to look at and put it in the heading. The flags say how the chat's own model is read."""
        options = self.session.settings.engine
        if not (model := self.argument or options.model):
            raise BadInput("No model has been chosen yet.", f"Write /{self.FIRST_TAB or 'inspect'} MODEL.")
        self.set_heading_detail(model)
        if model != options.model:
            return model, []
        flags = [f"--revision={options.revision}"] if options.revision else []
        return model, flags + (["--trust-remote-code"] if options.trust_remote_code else [])

    async def _check(self) -> None:
        options, verdict = self.session.settings.engine, self.query_one("#verdict", Static)

        def show_progress(line: str) -> None:
            verdict.update(plain(f"{line}…", MUTED))

        try:
            model, flags = self._subject()
            if model == options.model:
                flags += [f"--{name}={value}" for name in ("adapter", "tokenizer") if (value := getattr(options, name))]
            show_progress("Reading its config and headers")
            # A glance at a model on the Hub must not start a download of many gigabytes.
            report = await subcommand.run(["check", "--no-download", *flags], model, CheckReport, show_progress)
        except Exception as error:
            self.query_one(FindingList).show([])
            verdict.update(plain(f"✗ {logs.client_problem(error)}", "$text-error"))
            return
        self.query_one(FindingList).show(report.findings)
        levels = Counter(finding.level for finding in report.findings if finding.subject != "run")
        counts = [plural(levels[level], level) for level in ("error", "warning") if levels[level]]
        verdict.update(plain(f"{' and '.join(counts) or 'No errors or warnings'}.", "bold"))

    async def _read(self) -> None:
        options, loaded = self.session.settings.engine, self.session.engine.loaded
        model, flags = self._subject()
        if model == options.model and loaded and loaded.setup.tp_size > 1:
            flags += [f"--tp={loaded.setup.tp_size}", *(f"--tp-rule={k}={v}" for k, v in options.tp_rules.items())]
        self.show_status("Reading its config and headers…")
        found = await subcommand.run(["inspect", *flags], model, Description)
        self.show_status(" ".join(found.notices))
        self.query_one(ModelSummary).show(found)
        self.query_one(ModuleTree).show(found)
        texts = {
            "config": _fenced(json.dumps(found.config, indent=2, ensure_ascii=False), "json"),
            "generation": _fenced(json.dumps(found.generation_config, indent=2, ensure_ascii=False), "json"),
            "template": _fenced(found.chat_template, "jinja") if found.chat_template else "There is no chat template.",
            "card": _without_front_matter(found.model_card) or "There is no model card.",
        }
        for name, source in texts.items():
            self.query_one(f"#{name}", _Text).show(source)


class _Text(Lines):
    """Shows a Markdown document."""

    _source = ""

    def show(self, source: str) -> None:
        self._source = source
        self.redraw()

    def lay_out(self, width: int) -> list[Content]:
        return markdown.Document(width).lines(self._source)


def _fenced(code: str, language: str) -> str:
    fence = "~" * 40  # This is longer than any fence inside a template, so the block cannot end early.
    return f"{fence}{language}\n{code}\n{fence}"


def _without_front_matter(card: str) -> str:
    if not card.startswith("---\n"):
        return card
    return card.partition("\n---\n")[2] or card
