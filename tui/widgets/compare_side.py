"""One side of the Compare screen."""

from textual.app import ComposeResult
from textual.containers import Vertical

from tpuchat.protocol.records import TokenLogprobs
from tpuchat.session.compare import Comparison
from tpuchat.text import format_speed, plural
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.probability import Shade, band, candidates
from tpuchat.tui.widgets.alternatives import Candidate, CandidateList
from tpuchat.tui.widgets.charts import PROBABILITY, Chart
from tpuchat.tui.widgets.flow import TokenFlow
from tpuchat.tui.widgets.stats import StatsBox, band_counts, figures_of

_SHARED = Shade("the same in both", MUTED, MUTED)
_OURS, _THEIRS = "this side", "other side"
_OTHER_CANDIDATES = 3


class SideView(Vertical):
    """Shows one reply as a heat map, and what its model made of the first difference."""

    DEFAULT_CSS = """
    SideView {
        CandidateList { height: auto; }
        Chart { height: 7; }
    }
    """

    def __init__(self, comparison: Comparison, is_first: bool) -> None:
        super().__init__()
        self._comparison = comparison
        self.side = comparison.first if is_first else comparison.second
        self._other = comparison.second if is_first else comparison.first
        self.flow = TokenFlow()
        self._chart = Chart(PROBABILITY)
        self._candidates, self._summary = CandidateList(remark_cells=len(_THEIRS)), StatsBox("Summary")

    def compose(self) -> ComposeResult:
        yield from (self.flow, self._chart, self._candidates, self._summary)

    def on_mount(self) -> None:
        reply, index = self.side.reply, self._comparison.first_difference
        speed = reply.timings.decode_tokens_per_s
        length = plural(len(reply.token_ids), "token")
        self.flow.border_subtitle = plain(f"{length} · {format_speed(speed)}" if speed else length)
        if not (tokens := reply.logprobs):  # Beam search records none.
            self.flow.show_note(reply.text, "")
            self._chart.display = self._candidates.display = self._summary.display = False
            return
        shades = [_SHARED if number < (index or 0) else band(token.logprob) for number, token in enumerate(tokens)]
        self.flow.cursor = -1 if index is None else index
        self.flow.show([token.text for token in tokens], shades)
        self._chart.show(tokens)
        self._chart.move_to(self.flow.cursor)
        self._summary.show(figures_of(tokens), band_counts(tokens), len(tokens))
        if index is None:
            self._candidates.display = False
            return
        ours, theirs = map(self._comparison.logprobs_at_first_difference, (self.side, self._other))
        self._candidates.border_title = plain(f"Probabilities at token {index + 1:,}")
        if ours:
            self._candidates.show(candidates_at_difference(ours, theirs))
        else:
            self._candidates.show_note("This reply had already ended.")


def candidates_at_difference(ours: TokenLogprobs, theirs: TokenLogprobs | None) -> list[Candidate]:
    """Return one side's most likely tokens at the first difference, always with the tokens of both sides."""
    recorded = candidates(ours)
    # Two models may have different vocabularies, so the other side's token is found by its text. Tokens that are part
    # of a character all have the same text, so only their ids tell them apart.
    same_text = (row for row in recorded if theirs and row.text == theirs.text)
    their_id = next((row.id for row in same_text if "\ufffd" not in row.text or (theirs and row.id == theirs.id)), None)
    remarks = {their_id: _THEIRS, ours.id: _OURS}
    others = [row.id for row in recorded if row.id not in remarks][:_OTHER_CANDIDATES]
    shown = (row for row in recorded if row.id in remarks or row.id in others)
    rows = [Candidate(row.text, row.logprob, remarks.get(row.id, "")) for row in shown]
    if theirs and their_id is None and ours.top:
        rows.append(Candidate(theirs.text, ours.top[-1].logprob, _THEIRS, is_bound=True))
    return rows
