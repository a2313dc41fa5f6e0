"""The Score screen, which shows a model's loss on a text, against another side or over a training run."""

import asyncio
from functools import partial

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical

from tpuchat.config import datasets
from tpuchat.config.settings import model_key
from tpuchat.errors import BadInput
from tpuchat.protocol.queries import Document
from tpuchat.session.scores import Checkpoint, Score
from tpuchat.session.scoring import Progress, Scoring, checkpoints_of
from tpuchat.session.sides import returning_to_settings
from tpuchat.text import one_line, plural
from tpuchat.tui import score_request
from tpuchat.tui.paint import bar
from tpuchat.tui.score_request import ScoreRequest
from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.run_view import RunView
from tpuchat.tui.widgets.score_figures import ScoreFigures
from tpuchat.tui.widgets.score_view import ScoreView, ranking_of

_BAR_CELLS = 16
_QUOTED_CHARACTERS = 60
_SCORING = "scoring"  # The group of the worker that Esc stops.


class ScoreScreen(Page):
    HEADING = "Score"
    BINDINGS = [Binding("escape", "stop", "Stop"), Binding("escape", "back", "Back")]

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._is_scoring = False
        self._run: RunView | None = None
        self._body = Vertical()
        self._text = Vertical()  # One score's figures and text. With a run, it takes the table's place.

    def body(self) -> ComposeResult:
        with self._body:
            yield self._text

    def on_mount(self) -> None:
        self.run_in_background(self._score, group=_SCORING)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Esc leaves a checkpoint's text first, then stops the scoring, and then closes the screen."""
        stops = self._is_scoring and not self._shows_a_checkpoint
        return {"stop": stops, "back": not stops}.get(action, True)

    def action_stop(self) -> None:
        self.workers.cancel_group(self, _SCORING)
        self._set_scoring(False)
        if self._run and self._run.has_results:
            self.show_status("■ Stopped. The other checkpoints were not scored.")
        else:
            self.chat_app.chat.show_note("The scoring was stopped.")
            self.dismiss()

    def action_back(self) -> None:
        if self._run and self._shows_a_checkpoint:
            self._run.display, self._text.display = True, False
            self.set_focus(self._run)
        else:
            self.dismiss()

    def on_run_view_opened(self, event: RunView.Opened) -> None:
        self.run_in_background(partial(self._show_score, event.score), group="text")

    @property
    def _shows_a_checkpoint(self) -> bool:
        return self._run is not None and self._text.display

    async def _score(self) -> None:
        request = score_request.parse(self.argument)
        self._set_scoring(True)
        try:
            self.show_status("Reading…")
            subject, documents = await self._documents(request)
            self.set_heading_detail(subject)
            checkpoints = await _checkpoints(request.run) if request.run else []
            await self.wait_for_the_model()
            async with returning_to_settings(self.session):
                self.show_status("Preparing the model and the tokens…")
                scoring = Scoring(self.session, documents, request.windowing, self._show_progress)
                if checkpoints:
                    run = await self._show_run(checkpoints)
                    await scoring.of_run(checkpoints, request.against, partial(self._show_checkpoint, run))
                else:
                    await self._show_score(await scoring.of_model(request.against))
                self._set_scoring(False)
                self.show_status("Loading your own model again…")
            self.show_status()
        finally:
            self._set_scoring(False)

    async def _documents(self, request: ScoreRequest) -> tuple[str, list[Document]]:
        """Return the screen's heading, and what is to be scored."""
        if request.file or request.text:
            subject = str(request.file or f"“{one_line(request.text, _QUOTED_CHARACTERS)}”")
            documents = (await asyncio.to_thread(_read, request))[: request.limit]
            return subject if len(documents) == 1 else f"{subject} · {plural(len(documents), 'record')}", documents
        turns = self.session.conversation.turns
        if not any(turn.role == "assistant" and (turn.content or turn.reasoning) for turn in turns):
            raise BadInput("This chat has no reply to score.", "Write /score FILE, or /score and any text.")
        return "The assistant's tokens in this chat", [Document(turns, "this chat")]

    async def _show_run(self, checkpoints: list[Checkpoint]) -> RunView:
        self._run, self._text.display = RunView(checkpoints), False
        await self._body.mount(self._run)
        self.set_focus(self._run)
        return self._run

    def _show_checkpoint(self, run: RunView, scored: Checkpoint) -> None:
        run.update(scored)
        self.show_status("Loading the next checkpoint…")

    async def _show_score(self, score: Score) -> None:
        view = ScoreView(score, await ranking_of(score))
        await self._text.remove_children()
        await self._text.mount(ScoreFigures(score), view)
        self._text.display = True
        if self._run:
            self._run.display = False
        self.set_focus(view)

    def _show_progress(self, progress: Progress) -> None:
        label, done, total = progress
        if done < total:
            self.show_status(f"{bar(done / total, _BAR_CELLS).plain} {done:,} of {plural(total, 'token')} · {label}")
        else:
            self.show_status(f"Scored {label}…")

    def _set_scoring(self, is_scoring: bool) -> None:
        self._is_scoring = is_scoring
        if self.is_attached:
            self.refresh_bindings()


def _read(request: ScoreRequest) -> list[Document]:
    if request.file:
        return datasets.read_documents(request.file)
    return datasets.parse_documents(request.text, "your text")


async def _checkpoints(run: str) -> list[Checkpoint]:
    if not (checkpoints := await checkpoints_of(model_key(run))):
        raise BadInput(f"There are no checkpoints in {run}.", "Give the folder that holds checkpoint-100 and the like.")
    return checkpoints
