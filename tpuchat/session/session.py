"""What a user can do to a chat, whichever front end they do it from."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from tpuchat.catalog.source import locate
from tpuchat.client.connection import Unusable, connect
from tpuchat.client.engine_client import EngineClient
from tpuchat.client.engine_state import EngineState
from tpuchat.config.settings import Settings, Values, remember
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS, EngineOptions
from tpuchat.protocol.queries import Preflight
from tpuchat.protocol.records import NO_START, Alternative, Problem, Reply, Start, Turn
from tpuchat.session.conversation import Conversation
from tpuchat.session.downloads import Downloads
from tpuchat.session.replies import PendingReply, ReplyQueue
from tpuchat.store.history import Chat, History, Message
from tpuchat.store.schema import IN_MEMORY


class Observer:
    """A front end. Each method may be left as it is."""

    def engine_changed(self, event: m.StateEvent | None) -> None:
        """None stands for a change that no event tells of, such as the engine's death."""

    def branch_changed(self) -> None:
        pass

    def reply_grew(self, message: Message, reply: Reply) -> None:
        pass

    def reply_ended(self, message: Message, reply: Reply, refusal: Problem | None) -> None:
        pass

    def notice(self, text: str) -> None:
        pass


class Session:
    def __init__(self, settings: Settings, observer: Observer, keep_warm: bool = True) -> None:
        """`keep_warm`: whether the engine outlives this process being killed."""
        self.settings = settings
        self.observer = observer
        self.client = EngineClient(self._on_event)
        self.replies = ReplyQueue(self.client, self._on_reply_end)
        self.downloads = Downloads(lambda text: self.observer.notice(text))
        self.adapters: list[str] = []  # Those that have been loaded in this run.
        self._stays_warm = keep_warm
        self._told: set[str] = set()
        self._history_trouble: Failure | None = None
        try:
            self.history = History()
        except Failure as failure:
            self.history, self._history_trouble = History(IN_MEMORY), failure
        self.conversation = self._converse(Chat(system=settings.preferences.system))

    @property
    def engine(self) -> EngineState:
        return self.client.state

    # The engine

    async def start(self) -> None:
        """With no model named, take the running engine as it is, but for the options that were given."""
        if self._history_trouble:
            self._on_history_trouble(self._history_trouble)
        if "model" not in self.settings.chosen:
            continued = self.conversation.chat.model
            with suppress(Unusable):
                if connection := await connect():
                    connection.close()
                    if continued in ("", connection.status.options.model):
                        self.settings = self.settings.adopting(connection.status.options)
            if continued:
                self.settings = self.settings.inheriting({"model": continued})
        await self.client.start(self.settings.engine, self._keep_warm_s)

    async def restart(self, force: bool = False) -> None:
        """Free the chips, then load with the settings in force. A message that waits is sent to the new engine."""
        self.replies.engine_lost()
        await self.client.close(keep=False)
        await self.client.start(self.settings.engine, self._keep_warm_s, force)

    async def change(self, values: Values) -> None:
        """Set values. If the engine must load again for them and that fails, the old settings come back."""
        values = self.with_implied(values)
        if (wanted := self.settings.changed(values).engine) != self.settings.engine:
            await self._preflight(wanted)
        before, self.settings = self.settings, self.settings.changed(values)
        if "system" in values:
            self.conversation.chat.system = self.settings.preferences.system
            self.conversation.save()
        if (wanted := self.settings.engine) == before.engine:
            return
        worked = self.engine.loaded is not None
        await self.restart()
        if (problem := (await self.client.settled()).problem) and worked and self.settings.engine == wanted:
            self.settings = self.settings.changed(before.values_to_undo(values))
            await self.restart()
            raise Failure(f"{problem.cause}\nThe previous settings are being loaded again.", problem.fix)

    def with_implied(self, values: Values) -> Values:
        loaded = self.engine.loaded
        if "model" in values:  # These belong to the model that is going.
            return dict.fromkeys(("revision", "tp_rules", "trust_remote_code", "adapter")) | values
        if "adapter" in values and loaded and loaded.setup.adapter == loaded.options.model:
            return {"model": loaded.setup.model, "revision": None} | values  # The adapter was given as the model.
        return values

    async def close(self, keep: bool) -> None:
        """A kept engine finishes the reply that it is writing."""
        if not keep:
            self.replies.cancel_or_unfollow()
            self.replies.engine_lost()
        self.conversation.save()
        await self.downloads.cancel(*self.downloads.progress)
        await self.client.close(keep)
        self.history.close()

    # The chat

    def new_chat(self) -> None:
        self.open_chat(Chat(system=self.settings.preferences.system))

    def continue_latest(self) -> None:
        latest = self.history.chats(limit=1)
        if not latest:
            raise self._history_trouble or BadInput("There is no saved chat to continue.", "Leave out --continue.")
        latest[0].system = self.settings.chosen.get("system", latest[0].system)
        self.open_chat(latest[0])

    def open_chat(self, chat: Chat, showing: str | None = None) -> None:
        if chat.id != self.conversation.chat.id or (showing and showing not in self.conversation):
            self.replies.cancel_or_unfollow()
            self.conversation = self._converse(chat)
        conversation = self.conversation
        if showing and showing in conversation:
            conversation.show(conversation[showing])
        for message in conversation.branch[-4:]:  # The engine may still be writing one, or hold its end.
            reply = conversation.reply(message)
            if reply and not reply.finish_reason and message not in self.replies:
                self.replies.add(PendingReply(conversation, message, m.Follow(message.id), reply))
            elif reply and reply.beams and conversation.siblings(message)[-1] is message:
                conversation.add_beams(message, reply)  # The engine finished it alone.
        self.observer.branch_changed()

    def rename_chat(self, chat_id: str, title: str) -> None:
        self.history.rename(chat_id, title)
        if chat_id == self.conversation.chat.id:
            self.conversation.chat.title = title

    def delete_chat(self, chat_id: str) -> None:
        if chat_id == self.conversation.chat.id:
            self.conversation.mark_deleted()
            self.new_chat()
        self.history.delete(chat_id)

    def recent_prompts(self) -> list[str]:
        try:
            return self.history.recent_prompts()
        except Failure as failure:
            self._history_trouble = failure
            return []

    def withdrawn_text(self, refused: Message) -> str:
        """What the user typed, if the refusal of its reply took it off the branch."""
        asked = [one for one in self.conversation.messages if one.id == refused.parent_id]
        return asked[0].content if asked and asked[0] not in self.conversation.branch else ""

    def add_turns(self, turns: list[Turn]) -> None:
        """Messages from a file. Nothing is asked of the model."""
        for turn in turns:
            check_size(turn.content)
        if turns[0].role == "system" and not self.conversation.branch:
            self.conversation.chat.system = self.settings.chosen.get("system", turns[0].content)
            turns = turns[1:]
        for turn in turns:
            self.conversation.add(turn.role, turn.content, self.conversation.chat.leaf_id)

    def send(self, text: str) -> Message:
        """Returns the reply's message, which is empty for now."""
        check_size(text)
        return self.answer(self.conversation.add("user", text, self.conversation.chat.leaf_id).id)

    def regenerate(self, message: Message | None = None) -> Message:
        message = message or self._last_message()
        self.replies.cancel()
        return self.answer(message.parent_id if message.role == "assistant" else message.id)

    def edit(self, message: Message, text: str) -> None:
        check_size(text)
        self.replies.cancel()
        edited = self.conversation.add(message.role, text, message.parent_id)
        if message.role == "user":
            self.answer(edited.id)
        self.conversation.save()
        self.observer.branch_changed()

    def extend(self, message: Message | None = None) -> Message:
        """Go on from where a reply was cut, as a sibling."""
        message = message or self._last_message()
        reply = self.own_reply(message, same_weights=True)
        if reply.finish_reason == "stop" and set(reply.sampling.stop) & set(self.settings.sampling.stop):
            raise BadInput("That reply ended at a stop string, and would end there again.", "`/set stop` removes it.")
        if reply.finish_reason == "eos":
            raise BadInput("The model finished that reply itself.", "Regenerate it, or send a message.")
        return self.answer(
            message.parent_id, Start(list(reply.token_ids), list(reply.logprobs), reply.prompt_token_ids)
        )

    def branch_at(self, message: Message, place: int, token: Alternative) -> Message:
        """Go on from another token than the one at `place`, as a sibling."""
        reply = self.own_reply(message, same_weights=True)
        if token.id in (self.engine.loaded.eos_ids if self.engine.loaded else ()):
            raise BadInput("That token ends the reply, so there is nothing to go on from.", "Pick another.")
        picked = msgspec.structs.replace(reply.logprobs[place], id=token.id, logprob=token.logprob, text=token.text)
        self.replies.cancel()
        return self.answer(
            message.parent_id,
            Start([*reply.token_ids[:place], token.id], [*reply.logprobs[:place], picked], reply.prompt_token_ids),
        )

    def step_sibling(self, message: Message, by: int) -> Message:
        siblings = self.conversation.siblings(message)
        self.conversation.show(sibling := siblings[(siblings.index(message) + by) % len(siblings)])
        self.observer.branch_changed()
        return sibling

    def answer(self, parent_id: str | None, start: Start = NO_START, overrides: Values | None = None) -> Message:
        """Ask for a reply under a message. `overrides`: settings for this reply alone."""
        if parent_id is None:
            raise BadInput("There is no message to reply to.", "Send one first.")
        conversation, settings = self.conversation, self.settings.changed(overrides or {})
        preferences = settings.preferences
        conversation.chat.model = settings.engine.model or ""
        message = conversation.add("assistant", "", parent_id)
        logprobs = (
            preferences.logprobs if len(start.ids) == len(start.logprobs) else None
        )  # For every token or for none.
        start = start if logprobs is not None else msgspec.structs.replace(start, logprobs=[])
        keys = preferences.watermark_keys
        command = m.Generate(message.id, [], time.time(), settings.sampling, preferences.raw, logprobs, start, keys)
        self.replies.add(PendingReply(conversation, message, command, Reply()))
        self.observer.branch_changed()
        return message

    def own_reply(self, message: Message, same_weights: bool = False) -> Reply:
        """Its tokens, if they are the loaded model's."""
        reply = self.conversation.reply(message)
        if reply is None or reply.setup is None:
            raise BadInput("That message has no tokens to go on from.", "Choose a reply that a model wrote here.")
        loaded = self.engine.loaded
        if reply.setup.model != (loaded.setup.model if loaded else self.settings.engine.model):
            raise BadInput(
                f"That reply's tokens are those of {Path(reply.setup.model).name}.", f"/model {reply.setup.model}"
            )
        if same_weights and loaded and reply.setup.adapter != loaded.setup.adapter:
            raise BadInput("That reply was written with another adapter.", f"/adapter {reply.setup.adapter or 'off'}")
        return reply

    async def _preflight(self, wanted: EngineOptions) -> None:
        """Refuse whatever can be refused without unloading the model."""
        now = self.settings.engine
        if self.engine.loaded and not self.engine.trouble and (wanted.device, wanted.hosts) == (now.device, now.hosts):
            if self.replies:
                self.observer.notice("The change waits for this reply to end. Esc ends it now.")
            await self.client.ask(Preflight(wanted), type(None))
        elif wanted.model and (wanted.model, wanted.revision) != (now.model, now.revision):
            await asyncio.to_thread(locate, wanted.model, wanted.revision)

    @property
    def _keep_warm_s(self) -> float:
        return 60 * self.settings.preferences.keep_warm_minutes if self._stays_warm else 0

    def _last_message(self) -> Message:
        if not (branch := self.conversation.branch):
            raise BadInput("This chat has no message yet.", "Send one first.")
        return branch[-1]

    def _converse(self, chat: Chat) -> Conversation:
        return Conversation(self.history, chat, self._on_history_trouble)

    def _on_history_trouble(self, failure: Failure) -> None:
        self._tell_once(f"This chat is not being saved. {failure.problem.cause} {failure.problem.fix}")

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            self.observer.notice(notice)

    def _on_event(self, event: m.StateEvent | m.ReplyEvent | None) -> None:
        if isinstance(event, m.ReplyEvent):
            self.replies.handle(event)
            if (pending := self.replies.current) and pending.message.id == event.id:
                self.observer.reply_grew(pending.message, pending.reply)
            return
        if isinstance(event, m.Notice):
            self.observer.notice(event.text)
        elif isinstance(event, m.Ready):
            model = event.loaded.options.model or event.loaded.setup.model
            remember(model=model)
            if (adapter := event.loaded.setup.adapter) and adapter not in self.adapters:
                self.adapters.append(adapter)
            if self.settings.engine.model is None:
                self.settings = self.settings.inheriting({"model": model})
            self.conversation.chat.model = self.conversation.chat.model or model
        elif self.engine.problem:
            self.replies.engine_lost()
        self.observer.engine_changed(event)

    def _on_reply_end(self, pending: PendingReply, refusal: Problem | None) -> None:
        conversation = pending.conversation
        if refusal and conversation.chat.leaf_id == pending.message.id:
            # Step back, or a message that cannot fit would push all before it out of every later prompt.
            conversation.withdraw(pending.message)
            self.observer.branch_changed()
        if pending.reply.beams:
            conversation.add_beams(pending.message, pending.reply)
            self.observer.branch_changed()
        self.observer.reply_ended(pending.message, pending.reply, refusal)


def check_size(text: str) -> None:
    if len(text) > MAX_MESSAGE_CHARACTERS:
        cause = f"The message has {len(text):,} characters, and the limit is {MAX_MESSAGE_CHARACTERS:,}."
        raise BadInput(cause, "Send a part of it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInput("The message holds bytes that are not UTF-8.", "Convert it, as with iconv.") from error
