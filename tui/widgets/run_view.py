"""The view of a training run's scores: a table of its checkpoints, and a plot of loss against step."""

from dataclasses import dataclass

from textual.app import ComposeResult
from textual.binding import Binding
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Static

from tpuchat.session import score_wording as wording
from tpuchat.session.scores import Checkpoint, Score, best_of
from tpuchat.tui.paint import MUTED, plain, stack
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.plot import PlotBox
from tpuchat.tui.widgets.table import TableBox, row_bindings


class RunView(Widget, can_focus=True):
    """Lists every checkpoint from the start, and fills in each row when its checkpoint has been scored."""

    DEFAULT_CSS = """
    RunView {
        height: 1fr;
        TableBox { height: auto; max-height: 50%; }
        Static { padding: 0 1; }
    }
    """
    BINDINGS = [*row_bindings("Checkpoint"), Binding("enter", "open", "Show its text", key_display="⏎")]

    @dataclass
    class Opened(Message):
        """The user wants to see this score's text."""

        score: Score

    def __init__(self, checkpoints: list[Checkpoint]) -> None:
        super().__init__()
        self._checkpoints = list(checkpoints)
        self._table = TableBox("Checkpoints", text_columns=[0])
        self._plot = PlotBox("Loss against step", "failed")
        self._remark = Static()

    def compose(self) -> ComposeResult:
        yield from (self._table, self._plot, self._remark)

    def on_mount(self) -> None:
        self._fill()

    @property
    def has_results(self) -> bool:
        return any(map(_is_done, self._checkpoints))

    def update(self, scored: Checkpoint) -> None:
        self._checkpoints = [scored if one.model == scored.model else one for one in self._checkpoints]
        self._fill()

    def on_box_clicked(self, event: Box.Clicked) -> None:
        if event.index == self._table.picked:
            self.action_open()
        self._move_to(event.index)

    def action_step(self, by: int) -> None:
        self._move_to((self._table.picked or 0) + by)

    def action_open(self) -> None:
        if score := self._checkpoints[self._table.picked or 0].score:
            self.post_message(self.Opened(score))

    def _fill(self) -> None:
        checkpoints, best = self._checkpoints, best_of(self._checkpoints)
        # The count of tokens is left to each checkpoint's own view, to make room for the KL in 80 columns.
        heading, *rows = (row[:2] + row[3:] for row in wording.run_table(checkpoints))
        styles = {}
        for index, checkpoint in enumerate(checkpoints):
            if checkpoint.problem:
                styles[index] = "$text-error"
            elif checkpoint is best:
                styles[index] = "bold $text-success"
            elif not checkpoint.score:
                styles[index], rows[index] = MUTED, rows[index][:2] + ("",) * (len(heading) - 2)
        self._table.show([heading, *rows], styles)
        self._table.border_subtitle = plain(f"best: {best.name}" if best else "")
        self.action_step(0)

    def _move_to(self, index: int) -> None:
        self._table.pick(index)
        picked = self._checkpoints[self._table.picked or 0]
        done = [(step, one) for step, one in wording.by_step(self._checkpoints) if _is_done(one)]
        cursor = next((place for place, (_, one) in enumerate(done) if one is picked), None)
        self._plot.show([(step, one.score.loss if one.score else None) for step, one in done], cursor)
        if picked.problem:
            failure = plain(f"✗ {picked.name} failed. {picked.problem}", "$text-error")
            self._remark.update(stack([failure, plain(f"To look into it, load it with /model {picked.model}", MUTED)]))
        elif picked.score:
            self._remark.update(plain(_describe(picked.score), MUTED))
        else:
            self._remark.update(plain(f"{picked.name} has no score yet.", MUTED))


def _is_done(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.score or checkpoint.problem)


def _describe(score: Score) -> str:
    sentences = [wording.describe_method(score), *score.notices]
    if against := score.against:
        sentences.append(f"{against.score.label} has a loss of {against.score.loss:.4f}.")
        if against.kl is not None:
            sentences.append(wording.describe_kl_method(against.score.label))
    return " ".join(sentences)
