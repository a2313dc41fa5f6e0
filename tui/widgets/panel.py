"""The dashboard of chips, overrides, compiles and timings, as a panel beside the chat or as a whole screen."""

from textual.content import Content

from tpuchat import text
from tpuchat.client.engine_state import EngineState
from tpuchat.session.session import Session
from tpuchat.tui.dashboard import chips, compiles, overrides, reply
from tpuchat.tui.paint import plain, side_by_side, spaced
from tpuchat.tui.widgets.lines import LiveLines
from tpuchat.tui.wrapping import wrapped

_FEW_ROWS, _SOME_ROWS, _MANY_ROWS = 2, 5, 60  # For the compiles that are finished, or for those that are left.
_NARROWEST_COLUMN, _WIDEST_COLUMN = 36, 52
_GAP = 2
_ROWS_FOR_DETAIL = 36


class Panel(LiveLines):
    """The sections in one column. It draws only what the engine has already sent, so it never waits for the engine."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def lay_out(self, width: int) -> list[Content]:
        engine = self._session.engine
        return spaced(
            [*chips.draw(engine, width), *_remarks(engine, width)],
            overrides.draw(engine.plan, width),
            compiles.draw(engine, width, _SOME_ROWS, _FEW_ROWS),
            reply.draw(self._session, width),
        )


class WidePanel(Panel):
    """The chips with the timings and overrides beside them, and the compiles below. Many chips take the whole width."""

    def lay_out(self, width: int) -> list[Content]:
        engine, detailed = self._session.engine, self.app.size.height >= _ROWS_FOR_DETAIL
        # In a short terminal, earlier compiles make way for the one that is running.
        most_finished = _FEW_ROWS if engine.compiling and not detailed else _MANY_ROWS
        timeline = compiles.draw(engine, width, most_finished, _MANY_ROWS if detailed else _FEW_ROWS)
        right = min(max(width * 2 // 5, _NARROWEST_COLUMN), _WIDEST_COLUMN)
        left = width - right - _GAP
        if left < max(chips.least_width(engine), _NARROWEST_COLUMN):
            top = [*chips.draw(engine, width, detailed), *_remarks(engine, width)]
            return spaced(top, timeline, overrides.draw(engine.plan, width), reply.draw(self._session, width))
        tiles = [*chips.draw(engine, left, detailed), *_remarks(engine, left)]
        beside = spaced(reply.draw(self._session, right), overrides.draw(engine.plan, right))
        return spaced(side_by_side([(tiles, left), (beside, right)], _GAP), timeline)


def _remarks(engine: EngineState, width: int) -> list[Content]:
    """Say what is unusual about the way that the model runs."""
    remarks = [plain(f"✗ {engine.trouble}", "$text-error")] if engine.trouble else []
    if (loaded := engine.loaded) and loaded.loop == "generate":
        remarks.append(plain("! Running on plain generate(), which is slower", "$text-warning"))
    if loaded and loaded.swapped_layers is not None:
        remarks.append(plain(f"Hub kernels: {text.tally(loaded.swapped_layers)}"))
    return [line for remark in remarks for line in wrapped(remark, width)]
