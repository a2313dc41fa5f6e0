"""The view of one score: the text shaded by loss, and the tokens that stand out."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical

from tpuchat.session.score_wording import format_kl
from tpuchat.session.scores import NEGLIGIBLE_KL, Difference, Score, ScoredDocument, ScoredToken
from tpuchat.text import without_file_name
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.probability import BANDS, Shade, percent
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.flow import label
from tpuchat.tui.widgets.stats import StatsBox
from tpuchat.tui.widgets.table import TableBox
from tpuchat.tui.widgets.token_view import TokenView

_PART_TOKENS = 4000  # Only this much of a document is laid out at a time, so its length costs nothing.
_LISTED = 100
_LOSS_EDGES = (1.0, 3.0, 6.0)
_KL_EDGES = (1, 3, 10)  # As multiples of the mean, which can be 1e-6 between two dtypes and 1 between two models.
_NOT_SCORED = Shade("unscored", MUTED, MUTED)


class Ranking(NamedTuple):
    worst: list[ScoredToken]
    differences: list[Difference]


async def ranking_of(score: Score) -> Ranking:
    """This reads every token's figures, so it runs in a thread."""
    return await asyncio.to_thread(lambda: Ranking(score.worst(_LISTED), score.differences(_LISTED)))


class ScoreView(TokenView, can_focus=True):
    """Shows one part of one document at a time. The cursor moves on from each part into the next."""

    DEFAULT_CSS = """
    ScoreView {
        &.-narrow TableBox { display: none; }
        &.-narrow .beside { height: auto; max-height: 50%; }
    }
    """
    BINDINGS = [
        Binding("left", "step(-1)", "Move", key_display="←↑↓→"),
        Binding("right", "step(1)", show=False),
        Binding("up", "change_line(-1)", show=False),
        Binding("down", "change_line(1)", show=False),
        Binding("n", "rank(1)", "Next highest"),
        Binding("p", "rank(-1)", show=False),
        Binding("left_square_bracket", "record(-1)", "Record", key_display="[ ]"),
        Binding("right_square_bracket", "record(1)", show=False),
        Binding("k", "switch_measure", "Loss or KL"),
    ]

    def __init__(self, score: Score, ranking: Ranking) -> None:
        super().__init__("Text")
        self._score, self._ranking = score, ranking
        self._by_kl = False
        self._shown = [index for index, document in enumerate(score.documents) if document.ids]
        self._document, self._start = self._shown[0], 0  # The part in the flow, by its document and first position.
        self._listed: list[ScoredToken] = []
        self._rank = -1  # Of the listed token that was visited last.
        self._details = StatsBox("Token")
        self._list = TableBox("", text_columns=[1, 2])

    def compose(self) -> ComposeResult:
        yield Vertical(self.flow, classes="main")
        yield Vertical(self._details, self._list, classes="beside")

    def on_mount(self) -> None:
        self._fill_list()
        self._fill_flow()
        self._go_to_record(self._document)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        can_run = {"switch_measure": bool(self._ranking.differences), "record": len(self._shown) > 1}
        return can_run.get(action, True)

    def on_box_clicked(self, event: Box.Clicked) -> None:
        event.stop()
        if event.box is self._list:
            self._go_to_rank(event.index)
        else:
            self.move_to(event.index)

    def move_to(self, index: int) -> None:
        """Move to an index in the flow. One beyond either end leads into the part or the record that is there."""
        position, place = self._start + index, bisect_left(self._shown, self._document)
        if 0 <= position < len(self._current.ids):
            self._go_to(self._document, position)
        elif position < 0 and place > 0:
            self._go_to_end_of(self._shown[place - 1])
        elif position > 0 and place + 1 < len(self._shown):
            self._go_to(self._shown[place + 1], 0)

    def cursor_moved(self, index: int) -> None:
        document, position = self._current, self._start + index
        record = f"{without_file_name(document.where).capitalize()} · token" if len(self._shown) > 1 else "Token"
        self.flow.border_title = plain(f"{record} {position + 1:,} of {len(document.ids):,}")
        self._details.border_title = plain(f"Token {label(document.texts[position])}")
        self._details.show(self._describe(position))
        places = [(token.document, token.position) for token in self._listed]
        self._list.pick(places.index(here) if (here := (self._document, position)) in places else None, reveal=False)

    def action_change_line(self, by: int) -> None:
        self._move_or_cross(self.flow.token_lines_away(by), by)

    def action_turn_page(self, by: int) -> None:
        self._move_or_cross(self.flow.token_pages_away(by), by)

    def action_first(self) -> None:
        self._go_to(self._shown[0], 0)

    def action_last(self) -> None:
        self._go_to_end_of(self._shown[-1])

    def action_record(self, by: int) -> None:
        self._go_to_record(self._shown[(bisect_left(self._shown, self._document) + by) % len(self._shown)])

    def action_rank(self, by: int) -> None:
        self._go_to_rank(max(self._rank + by, -1) % len(self._listed))

    def action_switch_measure(self) -> None:
        self._by_kl, self._rank = not self._by_kl, -1
        self._fill_list()
        self._fill_flow()
        self.cursor_moved(self.flow.cursor)

    @property
    def _current(self) -> ScoredDocument:
        return self._score.documents[self._document]

    def _move_or_cross(self, index: int, direction: int) -> None:
        """The flow stops at its ends, so a move that gets nowhere is one into the next part."""
        self.move_to(index + direction if index == self.flow.cursor else index)

    def _go_to(self, document: int, position: int) -> None:
        part = (document, position - position % _PART_TOKENS)
        if part != (self._document, self._start):
            self._document, self._start = part
            self._fill_flow()
        super().move_to(position - self._start)

    def _go_to_record(self, document: int) -> None:
        self._go_to(document, next(iter(self._score.documents[document].positions), 0))

    def _go_to_end_of(self, document: int) -> None:
        self._go_to(document, len(self._score.documents[document].ids) - 1)

    def _go_to_rank(self, rank: int) -> None:
        self._rank = rank
        self._go_to(self._listed[rank].document, self._listed[rank].position)
        self._list.pick(rank)

    def _fill_flow(self) -> None:
        document, start = self._current, self._start
        texts = document.texts[start : start + _PART_TOKENS]
        values, edges = (document.kl, self._kl_edges()) if self._by_kl else (document.losses, _LOSS_EDGES)
        shades = [_NOT_SCORED] * len(texts)
        for entry in range(bisect_left(document.positions, start), bisect_left(document.positions, start + len(texts))):
            shades[document.positions[entry] - start] = BANDS[bisect_right(edges, values[entry])]
        labels = [*(f"<{edge:g}" for edge in edges), "more"]
        labels[0] = f"{'KL' if self._by_kl else 'loss'} {labels[0]}"
        legend = [band._replace(label=text) for band, text in zip(BANDS, labels, strict=True)]
        self.flow.show_legend([*legend, _NOT_SCORED])
        self.show_tokens(texts, shades)

    def _kl_edges(self) -> Sequence[float]:
        mean = max(self._score.against.kl or 0, NEGLIGIBLE_KL) if self._score.against else NEGLIGIBLE_KL
        return [float(f"{mean * multiple:.1g}") for multiple in _KL_EDGES]

    def _fill_list(self) -> None:
        if self._by_kl:
            self._listed = [difference.token for difference in self._ranking.differences]
            rows = [(format_kl(kl), ours.guess, theirs.guess) for kl, ours, theirs in self._ranking.differences]
            title, headings = "Where the two differ most", ("KL", "MODEL", "AGAINST", "AT")
        else:
            self._listed = self._ranking.worst
            rows = [(f"{token.loss:.2f}", token.text, token.guess) for token in self._listed]
            title, headings = "Highest loss", ("LOSS", "TOKEN", "EXPECTED", "AT")
        self._list.border_title = plain(title)
        body = [
            (figure, label(first), label(second), self._place_of(token))
            for (figure, first, second), token in zip(rows, self._listed, strict=True)
        ]
        self._list.show([headings, *body])
        self._list.reveal(0)

    def _place_of(self, token: ScoredToken) -> str:
        return without_file_name(token.where) if len(self._shown) > 1 else f"#{token.position + 1:,}"

    def _describe(self, position: int) -> list[tuple[str, str]]:
        """Every token gets the same number of rows, so that the list below them stays still."""
        document, against = self._current, self._score.against
        other = against.score if against and against.kl is not None else None
        names = ["Loss", "Expected", *(["Other loss", "Other top", "KL"] if other else [])]
        entry = bisect_left(document.positions, position)
        if entry == len(document.positions) or document.positions[entry] != position:
            why = "not the assistant's" if position else "it is the first token"
            return [("Unscored", why), *[("", "")] * (len(names) - 1)]
        sides = [side.token(self._document, entry) for side in (self._score, other) if side]
        values = []
        for one in sides:
            values.append(f"{one.loss:.2f} nats · {percent(-one.loss)}")
            values.append(f"{label(one.guess)} ({percent(one.guess_logprob)})")
        return list(zip(names, values + ([f"{format_kl(document.kl[entry])} nats"] if other else []), strict=True))
