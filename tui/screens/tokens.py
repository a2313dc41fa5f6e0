"""The Tokens screen (F5), which shows a reply's probabilities, its prompt, and the tokenizer."""

from textual.app import ComposeResult
from textual.widgets import Static, TabbedContent, TabPane, Tabs

from tpuchat.store.history import Message
from tpuchat.tui.paint import MUTED, plain, stack
from tpuchat.tui.screens.page import TabbedPage
from tpuchat.tui.widgets.logprobs import LogprobsView
from tpuchat.tui.widgets.pieces import Playground, PromptView

_NO_REPLY = "There is no reply yet."


class TokensScreen(TabbedPage):
    HEADING = "Tokens"

    def body(self) -> ComposeResult:
        """Build the tabs for the selected reply, or else for the last one."""
        conversation = self.session.conversation
        candidates = (self.chat_app.chat.transcript.selected, *reversed(conversation.branch))
        message = next((candidate for candidate in candidates if candidate and candidate.role == "assistant"), None)
        with TabbedContent(initial="reply" if message and conversation.reply(message) else "tokenizer"):
            with TabPane("Reply", id="reply"):
                if message is None:
                    yield _Empty(_NO_REPLY, "Send a message to see how likely each token of the reply was.")
                elif self._has_logprobs(message):
                    yield LogprobsView(self, message)
                else:
                    yield _Empty("No probabilities were recorded for this reply.", self._how_to_get_logprobs())
            with TabPane("Prompt", id="prompt"):
                if message:
                    yield PromptView(self, message)
                else:
                    yield _Empty(_NO_REPLY, "Send a message to see the exact tokens that the model is given.")
            with TabPane("Tokenizer", id="tokenizer"):
                yield Playground(self)

    def on_mount(self) -> None:
        self.query_one(Tabs).can_focus = False  # Otherwise a click on the open tab takes the keys from its tokens.

    def _how_to_get_logprobs(self) -> str:
        settings = self.session.settings
        if settings.preferences.logprobs is None:
            return "Type /set logprobs 5, then regenerate it."
        if settings.sampling.beams > 1:
            return "Beam search records none. Type /set beams 1, then regenerate it."
        return "Regenerate it to get them."

    def _has_logprobs(self, message: Message) -> bool:
        """Whether a reply has probabilities, or is still being written and will have them."""
        reply = self.session.conversation.reply(message)
        if reply and reply.token_ids:
            return bool(reply.logprobs)
        return message in self.session.replies and self.session.settings.preferences.logprobs is not None


class _Empty(Static):
    """Says why a tab has nothing to show, and what to do about it."""

    DEFAULT_CSS = "_Empty { height: 1fr; padding: 0 1; content-align: center middle; text-align: center; }"

    def __init__(self, why: str, fix: str) -> None:
        super().__init__(stack([plain(why, "bold"), plain(fix, MUTED)]))
