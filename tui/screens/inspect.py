"""The Inspect screen (F4), which shows the output of `tpuchat inspect`."""

import json

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import TabbedContent, TabPane

from tpuchat.client import subcommand
from tpuchat.errors import BadInput
from tpuchat.protocol.description import Description
from tpuchat.tui import markdown
from tpuchat.tui.screens.page import TabbedPage
from tpuchat.tui.widgets.lines import Lines
from tpuchat.tui.widgets.model_summary import ModelSummary
from tpuchat.tui.widgets.modules import ModuleTree

_TEXTS = {"config": "Config", "generation": "Generation", "template": "Template", "card": "Card"}


class InspectScreen(TabbedPage):
    HEADING = "Inspect"

    def body(self) -> ComposeResult:
        with TabbedContent():
            with TabPane("Summary"):
                yield VerticalScroll(ModelSummary())
            with TabPane("Modules"):
                yield ModuleTree(self)
            for name, title in _TEXTS.items():
                with TabPane(title):
                    yield VerticalScroll(_Text(id=name))

    def on_mount(self) -> None:
        self.run_in_background(self._read)

    async def _read(self) -> None:
        options, loaded = self.session.settings.engine, self.session.engine.loaded
        if not (model := self.argument or options.model):
            raise BadInput("No model has been chosen yet.", "Write /inspect MODEL.")
        command = ["inspect"]
        if model == options.model:
            command += [f"--revision={options.revision}"] if options.revision else []
            command += ["--trust-remote-code"] if options.trust_remote_code else []
            if loaded and loaded.setup.tp_size > 1:
                command += [
                    f"--tp={loaded.setup.tp_size}",
                    *(f"--tp-rule={k}={v}" for k, v in options.tp_rules.items()),
                ]
        self.set_heading_detail(model)
        self.show_status("Reading its config and headers…")
        found = await subcommand.run(command, model, Description)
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
