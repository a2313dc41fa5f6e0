"""Two replies side by side, as the Compare screens show them."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.widgets import Static

from tpuchat.protocol.records import Problem, Reply, TokenLogprobs
from tpuchat.session.compare import first_difference, token_at
from tpuchat.text import format_speed, plural
from tpuchat.tui.paint import MUTED, heading, plain, spread
from tpuchat.tui.probability import BANDS, Shade, band, candidates
from tpuchat.tui.widgets.alternatives import Candidate, CandidateList
from tpuchat.tui.widgets.charts import PROBABILITY, Chart
from tpuchat.tui.widgets.flow import TokenFlow
from tpuchat.tui.widgets.stats import StatsBox, band_counts, figures_of

_SHARED = Shade("the same in both", MUTED, MUTED)
_OURS, _THEIRS = "this side", "other side"
_OTHER_CANDIDATES = 3
_TITLE_MARGIN = 6  # The cells of a box's top edge that its title cannot use.


class SideBySide(Vertical):
    """Shows two replies that scroll together, each under its label. A screen's CSS hides what it has no room for."""

    DEFAULT_CSS = """
    SideBySide {
        .labels { height: auto; max-height: 30%; }
        .labels Static { width: 1fr; padding: 0 2; }
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self._views = (SideView(), SideView())
        self._labels: Sequence[str] = ("", "")
        self._is_shaded = False
        self._long_labels = Horizontal(Static(), Static(), classes="labels")

    def compose(self) -> ComposeResult:
        yield from (self._long_labels, Horizontal(*self._views))

    def show(self, labels: Sequence[str], first: Reply | Problem, second: Reply | Problem) -> None:
        """A side that has no reply shows why."""
        self._labels = labels
        self._is_shaded = any(isinstance(one, Reply) and one.logprobs for one in (first, second))
        index = first_difference(first, second) if isinstance(first, Reply) and isinstance(second, Reply) else None
        for view, ours, theirs in zip(self._views, (first, second), (second, first), strict=True):
            view.show(ours, index, token_at(theirs, index) if isinstance(theirs, Reply) else None)
        self.on_resize()

    def with_legend(self, line: Content) -> Content:
        """Add what the shades mean to a screen's heading, if a reply is shaded and there is room."""
        legend, width = self._views[0].flow.legend(BANDS).stylize_before("not bold"), self.app.size.width - 2
        has_room = line.cell_length + legend.cell_length < width
        return spread(line, legend, width) if self._is_shaded and has_room else line

    def scroll_both(self, where: str) -> None:
        for view in self._views:
            getattr(view.flow, f"scroll_{where}")(animate=False)

    def on_resize(self) -> None:
        # A label that is too long for the edge of its box moves above it, where it can wrap.
        longest = max(plain(label).cell_length for label in self._labels)
        self._long_labels.display = is_too_long = longest > self.app.size.width // 2 - _TITLE_MARGIN
        for view, above, label in zip(self._views, self._long_labels.query(Static), self._labels, strict=False):
            view.flow.border_title = plain("" if is_too_long else label)
            above.update(heading(label))
        self.call_after_refresh(self._space_alike)

    def _space_alike(self) -> None:
        """Space out the lines of both replies or of neither, so that they are level, and bring the mark into view."""
        flows = [view.flow for view in self._views]
        both_fit = all(flow.spaced_height <= flow.size.height for flow in flows)
        for flow in flows:
            flow.may_space_lines = both_fit
            flow.redraw()
            flow.on_resize()


class SideView(Vertical):
    """Shows one reply as a heat map, and what its model made of the first difference."""

    DEFAULT_CSS = """
    SideView {
        CandidateList { height: auto; }
        Chart { height: 7; }
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self.flow = TokenFlow()
        self._chart = Chart(PROBABILITY)
        self._candidates, self._summary = CandidateList(remark_cells=len(_THEIRS)), StatsBox("Summary")

    def compose(self) -> ComposeResult:
        yield from (self.flow, self._chart, self._candidates, self._summary)

    def show(self, reply: Reply | Problem, index: int | None, theirs: TokenLogprobs | None) -> None:
        """`index` is that of the first difference, and `theirs` is the other side's token there."""
        tokens = reply.logprobs if isinstance(reply, Reply) else []
        shades = [_SHARED if number < (index or 0) else band(token.logprob) for number, token in enumerate(tokens)]
        self.flow.cursor = -1 if index is None else index
        self.flow.show([token.text for token in tokens], shades)
        self.flow.scroll_home(animate=False, immediate=True)
        for box in (self._chart, self._summary):
            box.set_class(not tokens, "hidden")
        self._candidates.set_class(not tokens or index is None, "hidden")
        if isinstance(reply, Problem):
            self.flow.border_subtitle = None
            self.flow.show_note(f"✗ {reply}", "$text-error")
            return
        speed, length = reply.timings.decode_tokens_per_s, plural(len(reply.token_ids), "token")
        self.flow.border_subtitle = plain(f"{length} · {format_speed(speed)}" if speed else length)
        if not tokens:  # Beam search records none.
            self.flow.show_note(reply.text, "")
            return
        self._chart.show(tokens)
        self._chart.move_to(self.flow.cursor)
        self._summary.show(figures_of(tokens), band_counts(tokens), len(tokens))
        if index is not None:
            ours = token_at(reply, index)
            self._candidates.border_title = plain(f"Probabilities at token {index + 1:,}")
            self._candidates.show(candidates_at_difference(ours, theirs) if ours else [])
            self._candidates.show_note("" if ours else "This reply had already ended.")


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
