"""The dialog in which a weight's parallel style is chosen."""

from collections.abc import Sequence

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList

from tpuchat import text
from tpuchat.protocol.parallel_styles import meaning
from tpuchat.protocol.queries import StyleVerdict
from tpuchat.tui.dashboard.overrides import short_name
from tpuchat.tui.paint import MUTED, plain, stack
from tpuchat.tui.plan_text import describe_rules
from tpuchat.tui.screens.dialogs import Dialog
from tpuchat.tui.widgets.drawn import Drawn
from tpuchat.tui.wrapping import wrap_paragraphs

_NAME_WIDTH, _DIALOG_WIDTH = 26, 124


class StylePicker(Dialog[dict[str, str]]):
    """Explains each style, and greys out those that the planner refuses. The result is the overrides to add."""

    BINDINGS = [Binding("f", "fix")]
    DEFAULT_CSS = """
    StylePicker {
        #styles { width: 124; max-width: 100%; height: auto; max-height: 100%; padding: 0 1; background: $background;
                  border: round $primary; border-title-style: bold; border-subtitle-color: $text-muted; }
        OptionList, OptionList:focus { height: auto; padding: 0; border: none; background: $background;
                                       background-tint: transparent; }
        #style-advice { border-top: solid $border-blurred; }
    }
    """

    def __init__(self, pattern: str, current: str, verdicts: Sequence[StyleVerdict]) -> None:
        super().__init__()
        self._pattern, self._current = pattern, current
        self._verdicts = sorted(verdicts, key=lambda verdict: (bool(verdict.refusal), not verdict.companions))
        self._list = OptionList(*(plain(verdict.style) for verdict in self._verdicts))
        self._list.highlighted = next((index for index, one in enumerate(self._verdicts) if one.style == current), 0)
        self._advice = Drawn(self._draw_advice, id="style-advice")

    def compose(self) -> ComposeResult:
        with Vertical(id="styles") as box:
            box.border_title = plain(f"Style of {short_name(self._pattern)}")
            box.border_subtitle = "Enter chooses · Esc cancels"
            yield from (self._list, self._advice)

    def on_resize(self, event: events.Resize) -> None:
        width = min(event.size.width, _DIALOG_WIDTH) - 5  # Less the border, the padding and a scrollbar.
        is_compact = width < 100 or event.size.height < 26
        self.set_class(is_compact, "compact")
        self._advice.styles.height = advice_height = max(min(8 if is_compact else 3, event.size.height - 5), 1)
        self._list.styles.max_height = max(event.size.height - advice_height - 2, 1)
        for index, verdict in enumerate(self._verdicts):
            self._list.replace_option_prompt_at_index(index, self._entry(verdict, width))

    def on_option_list_option_highlighted(self) -> None:
        self._advice.redraw()

    def on_option_list_option_selected(self) -> None:
        if not (verdict := self._verdict).refusal:
            self.dismiss(None if verdict.style == self._current else {self._pattern: verdict.style})

    def action_fix(self) -> None:
        if (verdict := self._verdict).companions:
            self.dismiss({self._pattern: verdict.style} | verdict.companions)

    @property
    def _verdict(self) -> StyleVerdict:
        return self._verdicts[self._list.highlighted or 0]

    def _entry(self, verdict: StyleVerdict, width: int) -> Content:
        """Draw a style's name with all that there is to say of it, or in a small terminal with its verdict alone."""
        mark = "✗" if verdict.refusal else "●" if verdict.style == self._current else "○"
        name = plain(f"{mark} {verdict.style} ".ljust(_NAME_WIDTH), MUTED if verdict.refusal else "bold $text-primary")
        if self.has_class("compact"):
            brief = plain(verdict.refusal, MUTED) if verdict.refusal else plain(meaning(verdict.style))
            return (name + brief).truncate(max(width, 1), ellipsis=True)
        first, *rest = wrap_paragraphs(_about(verdict, MUTED if verdict.refusal else ""), width - name.cell_length)
        return stack([name + first, *(plain(" " * name.cell_length) + line for line in rest)])

    def _draw_advice(self, width: int) -> list[Content]:
        verdict = self._verdict
        if verdict.companions:
            changes = describe_rules(verdict.companions)
            advice = plain("Press f", "bold $text-primary") + plain(f" to choose it together with {changes}.")
        elif verdict.refusal:
            advice = plain(f"{verdict.style} cannot be chosen for this weight on this many chips.", MUTED)
        else:
            weights = text.size(verdict.weight_bytes_per_rank)
            advice = plain(f"With {verdict.style}, each chip holds {weights} of the model's weights.", "$text-success")
        return wrap_paragraphs([*(_about(verdict) if self.has_class("compact") else ()), advice], width)


def _about(verdict: StyleVerdict, style: str = "") -> list[Content]:
    refusal = [plain("Refused: ", "$text-error") + plain(f"{verdict.refusal}.", style)] if verdict.refusal else []
    return [plain(meaning(verdict.style), style), *refusal]
