"""The edits that a user can make to the open chat's tree of messages: send, regenerate, edit, continue and branch."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from tpuchat.client.engine_client import EngineClient
from tpuchat.config.settings import Settings, Values
from tpuchat.errors import BadInput
from tpuchat.protocol.records import NO_START, Alternative, Problem, Reply, Start, Turn
from tpuchat.session.conversation import Conversation
from tpuchat.session.replies import PendingReply, ReplyQueue
from tpuchat.session.requests import check_message, request_with
from tpuchat.session.saved_chats import SavedChats
from tpuchat.store.history import Message


class TreeEditor:
    """Adds messages to the open chat, and queues the replies that they need.

    No method waits for the engine. Those that ask for a reply return its message, which fills in as tokens arrive.
    """

    def __init__(
        self,
        chats: SavedChats,
        client: EngineClient,
        replies: ReplyQueue,
        *,
        get_settings: Callable[[], Settings],
        on_branch_changed: Callable[[], None],
    ) -> None:
        self._chats = chats
        self._client = client
        self._replies = replies
        self._get_settings = get_settings
        self._on_branch_changed = on_branch_changed

    @property
    def _conversation(self) -> Conversation:
        return self._chats.current

    def add_turns(self, turns: list[Turn]) -> None:
        """Append messages that were read from a file, without asking for a reply."""
        for turn in turns:
            check_message(turn.content)
        conversation = self._conversation
        if turns[0].role == "system" and not conversation.branch:
            conversation.chat.system = self._get_settings().chosen.get("system", turns[0].content)
            turns = turns[1:]
        for turn in turns:
            message = conversation.add(turn.role, turn.content, conversation.chat.leaf_id)
            if turn.reasoning:
                conversation.set_reply(message, turn.as_reply())

    def send(self, text: str) -> Message:
        """Append a message from the user, and ask for a reply to it."""
        check_message(text)
        self._get_settings().check_files()  # If one has gone, refuse before the chat changes.
        prompt = self._conversation.add("user", text, self._conversation.chat.leaf_id)
        return self.request_reply(prompt.id)

    def regenerate(self, message: Message | None = None) -> Message:
        """Ask for another reply in place of `message`, or to it if it is the user's. The default is the last one."""
        message = message or self._last_message()
        self._replies.cancel()
        return self.request_reply(message.parent_id if message.role == "assistant" else message.id)

    def edit(self, message: Message, text: str) -> None:
        """Add a sibling of `message` with new text. If the message is the user's, also ask for a reply."""
        check_message(text)
        self._get_settings().check_files()
        self._replies.cancel()
        edited = self._conversation.add(message.role, text, message.parent_id)
        if message.role == "user":
            self.request_reply(edited.id)
        self._conversation.save()
        self._on_branch_changed()

    def extend(self, message: Message | None = None) -> Message:
        """Continue a reply that was cut short, as a new sibling. The default is the last message.

        A message that was edited or imported has no tokens, so it is continued from its text, in a new child.
        """
        message = message or self._last_message()
        recorded = self._conversation.reply(message)
        if message.role == "assistant" and (recorded is None or recorded.is_imported):
            self._replies.cancel()
            return self.request_reply(message.id)
        reply = self.reply_from_current_model(message, same_adapter=True)
        if reply.finish_reason == "stop" and set(reply.sampling.stop) & set(self._get_settings().sampling.stop):
            raise BadInput("That reply ended at a stop string, and would end there again.", "`/set stop` removes it.")
        if reply.finish_reason == "eos":
            raise BadInput("The model finished that reply itself.", "Regenerate it, or send a message.")
        start = Start(list(reply.token_ids), list(reply.logprobs), reply.prompt_token_ids)
        return self.request_reply(message.parent_id, start)

    def branch_at(self, message: Message, index: int, token: Alternative) -> Message:
        """Replace the reply's token at `index` with `token`, and generate from there as a new sibling."""
        reply = self.reply_from_current_model(message, same_adapter=True)
        loaded = self._client.state.loaded
        if loaded and token.id in loaded.eos_ids:
            raise BadInput("That token ends the reply, so there is nothing to continue from.", "Pick another.")
        picked = replace(reply.logprobs[index], id=token.id, logprob=token.logprob, text=token.text)
        start = Start([*reply.token_ids[:index], token.id], [*reply.logprobs[:index], picked], reply.prompt_token_ids)
        self._replies.cancel()
        return self.request_reply(message.parent_id, start)

    def step_sibling(self, message: Message, by: int) -> Message:
        """Show and return the sibling that is `by` steps from `message`, wrapping around at the ends."""
        siblings = self._conversation.siblings(message)
        sibling = siblings[(siblings.index(message) + by) % len(siblings)]
        self._conversation.show(sibling)
        self._on_branch_changed()
        return sibling

    def request_reply(self, parent_id: str | None, start: Start = NO_START, overrides: Values | None = None) -> Message:
        """Queue a reply to the message `parent_id`. `overrides` are settings for this reply only."""
        if parent_id is None:
            raise BadInput("There is no message to reply to.", "Send one first.")
        conversation, settings = self._conversation, self._get_settings().changed(overrides or {})
        request = request_with(settings)
        message = conversation.add("assistant", "", parent_id)
        self._chats.record_settings()
        # A reply has logprobs for every token or for none, including the tokens that it starts with.
        logprobs = request.logprobs if len(start.ids) == len(start.logprobs) else None
        command = replace(
            request,
            id=message.id,
            turns=conversation.turns_before(message),
            unfinished_turns=conversation.unfinished_turns_before(message),
            history=bytes(conversation.history_file) if conversation.history_file else None,
            logprobs=logprobs,
            start=replace(start, logprobs=[]) if logprobs is None else start,
        )
        self._replies.add(PendingReply(conversation, message, command, Reply()))
        self._on_branch_changed()
        return message

    def finish_reply(self, pending: PendingReply, refusal: Problem | None) -> None:
        """Take a reply that was refused before its first token off the branch, and add any other beams."""
        conversation = pending.conversation
        if refusal and not pending.reply.token_ids and conversation.chat.leaf_id == pending.message.id:
            # If a message that is too long stayed on the branch, it would push all earlier ones out of later prompts.
            conversation.withdraw(pending.message)
            self._on_branch_changed()
        if pending.reply.beams:
            conversation.add_beams(pending.message, pending.reply)
            self._on_branch_changed()

    def withdrawn_text(self, refused: Message) -> str:
        """Return the prompt that a refused reply took off the branch, if any, so that the user can edit it."""
        conversation = self._conversation
        prompt = next((message for message in conversation.messages if message.id == refused.parent_id), None)
        return prompt.content if prompt and prompt not in conversation.branch else ""

    def reply_from_current_model(self, message: Message, same_adapter: bool = False) -> Reply:
        """Return the message's reply. Raise BadInput if another model wrote it, since its token ids would not match."""
        reply = self._conversation.reply(message)
        if reply is None or reply.setup is None:
            raise BadInput("No tokens were recorded for that message.", "Choose a reply that a model wrote here.")
        setup, loaded = reply.setup, self._client.state.loaded
        if setup.model != (loaded.setup.model if loaded else self._get_settings().engine.model):
            raise BadInput(f"That reply was written by {Path(setup.model).name}.", f"Load it with /model {setup.model}")
        if loaded and setup.tokenizer != loaded.setup.tokenizer:
            fix = f"Change to it with /set tokenizer {setup.tokenizer or 'off'}"
            raise BadInput("That reply was written with another tokenizer.", fix)
        if same_adapter and loaded and setup.adapter != loaded.setup.adapter:
            fix = f"Change to it with /adapter {setup.adapter or 'off'}"
            raise BadInput("That reply was written with another adapter.", fix)
        return reply

    def _last_message(self) -> Message:
        if not (branch := self._conversation.branch):
            raise BadInput("This chat has no message yet.", "Send one first.")
        return branch[-1]
