"""Shows the start of a saved chat beside the list on the History screen."""

from textual.content import Content

from tpuchat.session.conversation import Conversation
from tpuchat.session.session import Session
from tpuchat.store.search import Hit
from tpuchat.text import plural
from tpuchat.tui import markdown
from tpuchat.tui.paint import MUTED, plain, spaced
from tpuchat.tui.widgets.lines import Lines

_MOST_MESSAGES = 10
_MOST_LINES = 8  # Of each message.


class ChatPreview(Lines):
    """Shows a chat's first messages, starting at the search match if there is one."""

    DEFAULT_CSS = "ChatPreview { height: 1fr; padding: 0 1; border-left: solid $border-blurred; }"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._conversation: Conversation | None = None
        self._first_id: str | None = None

    def show(self, hit: Hit | None) -> None:
        self._conversation = Conversation(self._session.history, hit.chat) if hit else None
        self._first_id = hit.message_id if hit else None
        self.redraw()

    def lay_out(self, width: int) -> list[Content]:
        if not (conversation := self._conversation):
            return []
        branch, model = conversation.branch, conversation.chat.model
        first = next((index for index, message in enumerate(branch) if message.id == self._first_id), 0)
        blocks = [[plain(" · ".join(filter(None, (plural(len(branch), "message"), model))), MUTED)]]
        for message in branch[first : first + _MOST_MESSAGES]:
            name = (
                plain("Assistant", "bold $text-accent")
                if message.role == "assistant"
                else plain("You" if message.role == "user" else "System", "bold $text-primary")
            )
            lines = markdown.plain_lines(message.content[: (_MOST_LINES + 1) * width], width)
            blocks.append([name, *lines[:_MOST_LINES], *([plain("…", MUTED)] if len(lines) > _MOST_LINES else [])])
        return spaced(*blocks)
