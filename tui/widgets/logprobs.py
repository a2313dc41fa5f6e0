"""The Reply tab of the Tokens screen."""

import math
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import Static

from tpuchat.protocol.records import Reply
from tpuchat.session import detection
from tpuchat.session.wording import describe_detection
from tpuchat.store.history import Message
from tpuchat.tui.paint import MUTED, bar, plain, stack, token
from tpuchat.tui.widgets.lens import LensScreen
from tpuchat.tui.widgets.flow import TokenFlow

if TYPE_CHECKING:
    from tpuchat.tui.screens.page import Page

# Each probability band has a text style as well as a colour, so that it can be told apart without colour.
_BANDS = (
    (0.9, "90%+", "$text-success"),
    (0.5, "50–90%", "italic $text-secondary"),
    (0.1, "10–50%", "underline $text-warning"),
    (0.0, "under 10%", "bold underline $text-error"),
)
_MARKED, _UNMARKED = "bold underline $text-success", "$text"
_ROWS = 5


class LogprobsView(Vertical, can_focus=True):
    """Shows a reply coloured by each token's probability, and the alternatives to the token under the cursor."""

    BINDINGS = [
        Binding("left", "move(-1)", "Move", key_display="←→↑↓"),
        Binding("right", "move(1)", show=False),
        Binding("pageup", "move(-50)", show=False),
        Binding("pagedown", "move(50)", show=False),
        Binding("up", "pick(-1)", show=False),
        Binding("down", "pick(1)", show=False),
        Binding("enter", "branch", "Branch"),
        Binding("n", "next_uncertain", "Next uncertain"),
        Binding("l", "lens", "Lens"),
        Binding("w", "watermark", "Watermark"),
    ]

    def __init__(self, page: "Page", message: Message, reply: Reply) -> None:
        super().__init__()
        self._page, self._message, self._reply = page, message, reply
        self._logprobs = list(reply.logprobs)
        self._flow, self._legend, self._detail = TokenFlow(), Static(classes="legend"), Static(classes="detail")
        self._picked = 0
        self._by_watermark = False

    def compose(self) -> ComposeResult:
        yield from (VerticalScroll(self._flow, can_focus=False), self._legend, self._detail)

    def on_mount(self) -> None:
        self._colour_by_probability()
        self.action_move(0)

    def action_move(self, by: int) -> None:
        self._flow.move_to(self._flow.cursor + by)
        current = self._logprobs[self._flow.cursor]
        self._picked = next((index for index, alternative in enumerate(current.top) if alternative.id == current.id), 0)
        self._describe()

    def action_next_uncertain(self) -> None:
        """Move to the next token whose probability was below 50%, wrapping around at the end."""
        here, count = self._flow.cursor, len(self._logprobs)
        indices = ((here + step) % count for step in range(1, count + 1))
        uncertain = (index for index in indices if self._logprobs[index].logprob < math.log(0.5))
        self.action_move(next(uncertain, here) - here)

    def action_pick(self, by: int) -> None:
        self._picked = (self._picked + by) % max(len(self._logprobs[self._flow.cursor].top), 1)
        self._describe()

    def action_branch(self) -> None:
        """Generate a new branch from the picked alternative, and return to the chat."""
        index = self._flow.cursor

        async def branch() -> None:
            self._page.session.tree.branch_at(self._message, index, self._logprobs[index].top[self._picked])
            self._page.return_to_chat()

        if self._logprobs[index].top:
            self._page.run_in_background(branch)

    def action_lens(self) -> None:
        self.app.push_screen(LensScreen(self._message, self._flow.cursor))

    def action_watermark(self) -> None:
        self._by_watermark = not self._by_watermark
        if self._by_watermark:
            self._page.run_in_background(self._colour_by_watermark)
        else:
            self._colour_by_probability()

    def _colour_by_probability(self) -> None:
        def style(logprob: float) -> str:
            return next(style for threshold, _, style in _BANDS if math.exp(logprob) >= threshold)

        self._page.show_status()
        self._flow.show([(logprobs.text, style(logprobs.logprob)) for logprobs in self._logprobs])
        self._legend.update(Content("  ").join(plain(label, style) for _, label, style in _BANDS))

    async def _colour_by_watermark(self) -> None:
        found = max(await detection.of_reply(self._page.session, self._message), key=lambda result: result.z)
        styles = [MUTED if mark is None else _MARKED if mark > 0.5 else _UNMARKED for mark in found.marks]
        self._flow.show([(logprobs.text, style) for logprobs, style in zip(self._logprobs, styles, strict=False)])
        legend = (("favoured by the watermark", _MARKED), ("not favoured", _UNMARKED), ("not scored", MUTED))
        self._legend.update(Content("  ").join(plain(label, style) for label, style in legend))
        self._page.show_status(describe_detection(found))

    def _describe(self) -> None:
        """Show the details and the alternatives of the token under the cursor."""
        current = self._logprobs[self._flow.cursor]
        details = f"  {math.exp(current.logprob):.1%} · id {current.id} · entropy {current.entropy:.2f} nats"
        lines = [
            plain(token(current.text), "bold")
            + plain(f"{details} · {self._flow.cursor + 1} of {len(self._logprobs)}", MUTED)
        ]
        first = max(0, self._picked - _ROWS + 1)
        for index, alternative in enumerate(current.top[first : first + _ROWS], first):
            name = plain(
                f"{'›' if index == self._picked else ' '} {token(alternative.text)}",
                "bold" if index == self._picked else "",
            )
            probability = math.exp(alternative.logprob)
            chosen = plain("  chosen" if alternative.id == current.id else "", MUTED)
            lines.append(
                name.truncate(22, ellipsis=True, pad=True)
                + bar(probability, 30)
                + plain(f" {probability:6.1%}")
                + chosen
            )
        self._detail.update(stack(lines))
