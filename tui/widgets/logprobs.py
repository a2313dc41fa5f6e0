"""The Reply tab of the Tokens screen."""

from functools import partial
from heapq import nsmallest
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Static

from tpuchat.protocol.queries import Detection
from tpuchat.protocol.records import TokenLogprobs
from tpuchat.session import detection
from tpuchat.session.lens import layers_at
from tpuchat.session.wording import describe_detection
from tpuchat.store.history import Message
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.probability import BANDS, UNCERTAIN_BELOW, Shade, band, candidates
from tpuchat.tui.widgets.alternatives import Candidate, CandidateList
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.charts import ENTROPY, PROBABILITY, Chart
from tpuchat.tui.widgets.lens import LensBox
from tpuchat.tui.widgets.stats import StatsBox, band_counts, figures_of, nats
from tpuchat.tui.widgets.token_view import TokenView

if TYPE_CHECKING:
    from tpuchat.tui.screens.page import Page

_FAVOURED = Shade("favoured", "on $success 40%", "bold underline $text-success")
_NOT_FAVOURED = Shade("not favoured", "on $foreground 10%", "")
_NOT_SCORED = Shade("not scored", f"italic {MUTED}", f"italic {MUTED}")
_LEAST_LIKELY_ROWS = 50
_CATCH_UP_SECONDS = 0.5


class LogprobsView(TokenView, can_focus=True):
    """Shows a reply as a heat map, beside the alternatives and the logit lens for the token under the cursor."""

    DEFAULT_CSS = """
    LogprobsView {
        Chart { height: 6; }
        .entropy, StatsBox, LensBox, .verdict { display: none; }
        .alternatives { max-height: 50%; }
        .verdict { padding: 0 2; }
        &.-tall {
            .entropy, StatsBox { display: block; }
            Chart { height: 1fr; }
        }
        &.-short Chart, &.-narrow Chart { display: none; }
        &.-short .least-likely, &.-narrow .least-likely { display: none; }
        &.-short .alternatives, &.-narrow .alternatives { max-height: 100%; }
        &.-narrow .beside { height: auto; max-height: 50%; }
        &.-lens {
            LensBox { display: block; }
            StatsBox, .least-likely { display: none; }
            .alternatives { max-height: 50%; }
        }
        &.-narrow.-lens .beside { height: 2fr; max-height: 100%; }
    }
    """
    BINDINGS = [  # The titles of the boxes name the arrow keys, since 80 columns have no room for them in the footer.
        Binding("left", "step(-1)", show=False),
        Binding("right", "step(1)", show=False),
        Binding("up", "pick(-1)", show=False),
        Binding("down", "pick(1)", show=False),
        Binding("enter", "branch", "Branch here", key_display="⏎"),
        Binding("n", "next_uncertain", "Next uncertain"),
        Binding("l", "lens", "Lens"),
        Binding("w", "watermark", "Watermark"),
        Binding("shift+up", "scroll_lens(-1)", show=False),
        Binding("shift+down", "scroll_lens(1)", show=False),
    ]

    def __init__(self, page: "Page", message: Message) -> None:
        super().__init__("Reply")
        self._page, self._message = page, message
        self._tokens: list[TokenLogprobs] = []
        self._alternatives = CandidateList("Alternatives · ↑↓ picks one", remark_cells=len("chosen"))
        self._least_likely = CandidateList("Least likely tokens", remark_cells=len("#1234"))
        self._least_likely_indices: list[int] = []
        self._lens = LensBox(partial(layers_at, page.session, message))
        self._charts = (Chart(PROBABILITY), Chart(ENTROPY).add_class("entropy"))
        self._summary = StatsBox("Summary")
        self._verdict = Static(classes="verdict")
        self._by_watermark = False
        self._watermark: Detection | None = None
        self._clicked_row: int | None = None

    def compose(self) -> ComposeResult:
        self._alternatives.add_class("alternatives")
        self._least_likely.add_class("least-likely")
        yield Vertical(self.flow, self._verdict, *self._charts, classes="main")
        yield Vertical(self._alternatives, self._lens, self._summary, self._least_likely, classes="beside")

    def on_mount(self) -> None:
        self.flow.show_note("The reply has no tokens yet.")
        self._catch_up()
        if self._message in self._page.session.replies:
            self.set_interval(_CATCH_UP_SECONDS, self._catch_up)

    def on_box_clicked(self, event: Box.Clicked) -> None:
        if event.box is self._alternatives:
            # The chosen token starts out picked, so it takes two clicks like any other row.
            if event.index == self._clicked_row:
                self.action_branch()
            self._alternatives.pick(event.index)
            self._clicked_row = event.index
        else:
            self.move_to(self._least_likely_indices[event.index] if event.box is self._least_likely else event.index)

    def cursor_moved(self, index: int) -> None:
        token = self._tokens[index]
        rows = candidates(token)
        self._alternatives.border_subtitle = plain(f"id {token.id} · entropy {nats(token.entropy)}")
        self._alternatives.show([Candidate(row.text, row.logprob, "chosen" * (row.id == token.id)) for row in rows])
        self._alternatives.pick([row.id for row in rows].index(token.id))
        self._clicked_row = None
        self._show_position()
        for chart in self._charts:
            chart.move_to(index)
        if self.has_class("-lens"):
            self._lens.follow(index, token)

    def _size_flow(self) -> None:
        """In a tall view, give the reply the rows that it needs, within limits, and the charts the rest."""
        if self.has_class("-tall"):
            self.flow.styles.height = min(max(self.flow.spaced_height + 3, 8), self.size.height - 14)
        else:
            self.flow.styles.height = "1fr"

    def action_next_uncertain(self) -> None:
        """Move to the next token whose probability was below 50%, wrapping around at the end."""
        here, count = self.flow.cursor, len(self._tokens)
        indices = ((here + step) % count for step in range(1, count + 1))
        found = next((index for index in indices if self._tokens[index].logprob < UNCERTAIN_BELOW), None)
        if found is None:
            self.notify("No token of this reply was less than 50% likely.")
        else:
            self.move_to(found)

    def action_pick(self, by: int) -> None:
        if (picked := self._alternatives.picked) is not None:
            self._alternatives.pick((picked + by) % len(candidates(self._tokens[self.flow.cursor])))
            self._clicked_row = None

    def action_branch(self) -> None:
        """Generate a new branch from the picked alternative, and return to the chat."""
        index, picked = self.flow.cursor, self._alternatives.picked

        async def branch() -> None:
            if picked is not None and self._page.is_active:  # A third click can arrive as the screen closes.
                self._page.session.tree.branch_at(self._message, index, candidates(self._tokens[index])[picked])
                self._page.return_to_chat()

        self._page.run_in_background(branch, group="branch")

    def action_lens(self) -> None:
        if self.has_class("-lens"):
            self.remove_class("-lens")
            self._lens.stop()
        elif self._tokens:
            self.add_class("-lens")
            self._lens.follow(self.flow.cursor, self._tokens[self.flow.cursor])

    def action_scroll_lens(self, direction: int) -> None:
        self._lens.scroll_relative(y=direction * max(self._lens.size.height // 2, 1), animate=False)

    def action_watermark(self) -> None:
        self._by_watermark, self._watermark = not self._by_watermark, None
        self._shade()
        if self._by_watermark:
            self._page.run_in_background(self._detect_watermark, group="watermark")

    async def _detect_watermark(self) -> None:
        try:
            results = await detection.of_reply(self._page.session, self._message)
        except Exception:
            self._by_watermark = False
            raise
        if self._by_watermark:
            self._watermark = max(results, key=lambda result: result.z)
            self._shade()

    def _catch_up(self) -> None:
        """Show the tokens that have arrived, which is all of them unless the reply is still being written."""
        reply = self._page.session.conversation.reply(self._message)
        if reply is None or len(reply.logprobs) <= len(self._tokens):
            return
        is_first, tokens = not self._tokens, list(reply.logprobs)
        self._tokens = tokens
        self._shade()
        for chart in self._charts:
            chart.show(tokens)
        self._summary.show(figures_of(tokens), band_counts(tokens), len(tokens))
        indices = nsmallest(_LEAST_LIKELY_ROWS, range(len(tokens)), key=lambda index: tokens[index].logprob)
        self._least_likely_indices = indices
        self._least_likely.show([Candidate(tokens[i].text, tokens[i].logprob, f"#{i + 1}") for i in indices])
        # The box has room for the longest list, so that nothing under it jumps as the cursor moves.
        self._alternatives.styles.height = max(len(candidates(token)) for token in tokens) + 2
        if is_first:
            self.move_to(0)
        self._show_position()

    def _show_position(self) -> None:
        index, listed = self.flow.cursor, self._least_likely_indices
        self.flow.border_title = plain(f"Token {index + 1:,} of {len(self._tokens):,} · ←→ moves")
        self._least_likely.pick(listed.index(index) if index in listed else None, reveal=False)

    def _shade(self) -> None:
        """Shade the tokens by their watermark if it has been asked for and measured, or else by their probability."""
        found = self._watermark
        self._verdict.display = found is not None
        if found:
            marks = found.marks + [None] * (len(self._tokens) - len(found.marks))
            shades = [_NOT_SCORED if mark is None else _FAVOURED if mark > 0.5 else _NOT_FAVOURED for mark in marks]
            self._verdict.update(plain(describe_detection(found)))
        else:
            shades = [band(token.logprob) for token in self._tokens]
        self.flow.show_legend((_FAVOURED, _NOT_FAVOURED, _NOT_SCORED) if found else BANDS)
        self.show_tokens([token.text for token in self._tokens], shades)
