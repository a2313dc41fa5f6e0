"""The screen that shows the result of `/compare`."""

import math

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Footer, Static

from tpuchat.session.compare import Comparison, Side
from tpuchat.text import plural
from tpuchat.tui.paint import MUTED, heading, plain, stack, token
from tpuchat.tui.widgets.flow import TokenFlow


class CompareScreen(Screen[Side]):
    """Shows two replies side by side, and returns the side that the user chooses to continue from."""

    DEFAULT_CLASSES = "page"
    BINDINGS = [
        Binding("1,escape", "keep(1)", "Keep the left", key_display="1"),
        Binding("2", "keep(2)", "Keep the right"),
        Binding("up", "scroll(-1)", "Scroll", key_display="↑↓"),
        Binding("down", "scroll(1)", show=False),
        Binding("pageup", "scroll(-10)", show=False),
        Binding("pagedown", "scroll(10)", show=False),
    ]

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self._comparison = comparison

    def compose(self) -> ComposeResult:
        first, second = self._comparison.first, self._comparison.second
        first_difference = self._comparison.first_difference
        verdict = "No difference" if first_difference is None else f"First difference: token {first_difference + 1}"
        yield Static(plain("Compare") + plain(f"  {verdict}", "not bold"), id="heading")
        with Horizontal():
            for side, other in ((first, second), (second, first)):
                with Vertical(classes="side"):
                    yield Static(heading(side.label), classes="legend")
                    yield VerticalScroll(self._text(side), can_focus=False)
                    yield Static(self._statistics(side, other), classes="detail")
        yield Footer(show_command_palette=False, compact=True)

    def action_keep(self, number: int) -> None:
        self.dismiss(self._comparison.first if number == 1 else self._comparison.second)

    def action_scroll(self, by: int) -> None:
        for column in self.query(VerticalScroll):
            column.scroll_relative(y=by, animate=False)

    def _text(self, side: Side) -> TokenFlow | Static:
        """Show one reply with the shared prefix muted, and the cursor on the first token that differs."""
        if not side.reply.logprobs:
            return Static(plain(side.reply.text))
        flow, first_difference = TokenFlow(), self._comparison.first_difference
        flow.cursor = len(side.reply.logprobs) if first_difference is None else first_difference
        flow.tokens = [
            (logprobs.text, MUTED if index < (first_difference or 0) else "")
            for index, logprobs in enumerate(side.reply.logprobs)
        ]
        return flow

    def _statistics(self, side: Side, other: Side) -> Content:
        """Show this side's probability for both tokens at the first difference, and its length and speed."""
        lines = []
        own, theirs = map(self._comparison.logprobs_at_first_difference, (side, other))
        if own:
            lines.append(plain(f"{math.exp(own.logprob):6.1%}  {token(own.text)}", "bold"))
        if own and theirs:
            probability = next(
                (math.exp(alternative.logprob) for alternative in own.top if alternative.text == theirs.text), None
            )
            label = f"{probability:6.1%}" if probability is not None else f"<{math.exp(own.top[-1].logprob):5.1%}"
            lines.append(plain(f"{label}  {token(theirs.text)}") + plain("  the other side's token", MUTED))
        speed = side.reply.timings.decode_tokens_per_s
        return stack(
            [
                *lines,
                plain(plural(len(side.reply.token_ids), "token") + (f" · {speed:.1f} tok/s" if speed else ""), MUTED),
            ]
        )
