"""The Tokens screen (F5), which shows a reply's probabilities, its prompt, and the tokenizer."""

from textual.app import ComposeResult
from textual.widgets import Static, TabbedContent, TabPane

from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.screens.page import TabbedPage
from tpuchat.tui.widgets.logprobs import LogprobsView
from tpuchat.tui.widgets.pieces import Playground, PromptView


class TokensScreen(TabbedPage):
    HEADING = "Tokens"

    def body(self) -> ComposeResult:
        """Build the tabs for the selected reply, or else for the last one."""
        conversation = self.session.conversation
        candidates = (self.chat_app.chat.transcript.selected, *reversed(conversation.branch))
        message = next((candidate for candidate in candidates if candidate and candidate.role == "assistant"), None)
        reply = conversation.reply(message) if message else None
        with TabbedContent(initial="reply" if reply else "tokenizer"):
            with TabPane("Reply", id="reply"):
                if message and reply and reply.logprobs:
                    yield LogprobsView(self, message, reply)
                else:
                    why = "No probabilities were recorded for this reply. Regenerate it to get them."
                    yield Static(plain(why if message else "There is no reply yet.", MUTED), classes="legend")
            with TabPane("Prompt", id="prompt"):
                if message:
                    yield PromptView(self, message)
                else:
                    yield Static(plain("There is no reply yet.", MUTED), classes="legend")
            with TabPane("Tokenizer", id="tokenizer"):
                yield Playground(self)
