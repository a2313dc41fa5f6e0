"""The Tokens screen (F5), which shows a reply's probabilities, its prompt, the tokenizer, and attention."""

from textual.app import ComposeResult
from textual.widgets import Static, TabbedContent, TabPane, Tabs

from tpuchat.store.history import Message
from tpuchat.tui.paint import MUTED, plain, stack
from tpuchat.tui.screens.page import TabbedPage
from tpuchat.tui.widgets.attention import AttentionView
from tpuchat.tui.widgets.logprobs import LogprobsView
from tpuchat.tui.widgets.pieces import Playground, PromptView

_NO_REPLY = "There is no reply yet."
_ATTENTION = "attention"


class TokensScreen(TabbedPage):
    HEADING = "Tokens"
    _last_tab: str | None = None

    def body(self) -> ComposeResult:
        """Build the tabs for the selected reply, or else for the last one."""
        conversation = self.session.conversation
        candidates = (self.chat_app.chat.transcript.selected, *reversed(conversation.branch))
        message = next((candidate for candidate in candidates if candidate and candidate.role == "assistant"), None)
        initial = "reply" if message and conversation.reply(message) else "tokenizer"
        with TabbedContent(initial=_ATTENTION if self.argument == _ATTENTION else initial):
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
            with TabPane("Attention", id=_ATTENTION):
                if message:
                    yield AttentionView(self, message)
                else:
                    yield _Empty(_NO_REPLY, "Send a message to see what the model looked at for each token.")

    def on_mount(self) -> None:
        self.query_one(Tabs).can_focus = False  # Otherwise a click on the open tab takes the keys from its tokens.

    def on_tabbed_content_tab_activated(self, event: TabbedContent.TabActivated) -> None:
        """Keep the Reply and Attention tabs on the same token."""
        for reply, attention in zip(self.query(LogprobsView), self.query(AttentionView), strict=False):
            if self._last_tab == "reply":
                attention.reply_index = reply.flow.cursor
            elif self._last_tab == _ATTENTION:
                reply.move_to(attention.reply_index)
        self._last_tab = event.pane.id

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
