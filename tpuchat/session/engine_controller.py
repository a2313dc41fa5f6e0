"""Keeps the engine in line with the current settings."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from tpuchat.client.connection import Unusable, connect
from tpuchat.client.engine_client import EngineClient
from tpuchat.config import chat_settings
from tpuchat.config.settings import OF_ONE_MODEL, Settings, Values, remember
from tpuchat.config.templates import read_template
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Loaded
from tpuchat.session.replies import ReplyQueue
from tpuchat.store.history import Chat


class EngineController:
    """Owns the settings, and has the engine load again when one of its options changes."""

    def __init__(
        self,
        settings: Settings,
        client: EngineClient,
        replies: ReplyQueue,
        *,
        keep_warm: bool,
        on_notice: Callable[[str], None],
        on_change: Callable[[Values], None],
    ) -> None:
        self.settings = settings
        self.adapters: list[str] = []  # Every adapter that has been loaded in this run.
        self._client = client
        self._replies = replies
        self._keep_warm = keep_warm
        self._on_notice = on_notice
        self._on_change = on_change
        self._chat_has_saved_settings = False
        self._default_model: str | None = None  # What the engine chose when the settings named no model.
        self._users_options: EngineOptions | None = None  # The user's options, while `use` has others in their place.
        self._changing_engine = asyncio.Lock()

    def continue_with(self, chat: Chat) -> None:
        """Before the start, take on a saved chat's model and settings. Those given in this run still outrank them."""
        self.settings = chat_settings.for_continued_chat(self.settings, chat.model, chat.settings or {})
        self._chat_has_saved_settings = chat.settings is not None

    def switch_to(self, chat: Chat) -> None:
        """Take on the reply settings of a chat that is opened later on, and say what has changed and what has not."""
        if chat.settings is not None:
            self.settings, notices = chat_settings.for_opened_chat(self.settings, chat.model, chat.settings)
            for notice in notices:
                self._on_notice(notice)

    async def start(self, chat_model: str) -> None:
        """Start an engine or attach to the running one, without waiting for the model to load.

        If the user named no model, and the running engine has `chat_model` or that is empty, adopt that engine's
        options, except those that the user or a continued chat has set.
        """
        running = None if "model" in self.settings.chosen else await running_options()
        if running and running.model and chat_model in ("", running.model):
            # A chat's settings win. It never stores permission to run Hub code, so that is taken from the running
            # engine, but only if that very engine is then reused.
            permissions = {name: getattr(running, name) for name in chat_settings.CODE_PERMISSIONS}
            if not self._chat_has_saved_settings or replace(self.settings.engine, **permissions) == running:
                self.settings = self.settings.adopting(running)
        wanted = self.settings.engine
        await self._client.start(wanted, self._keep_warm_s, check=partial(_check_names, wanted))

    async def restart(self) -> None:
        """Start the engine again, ending one that is in the way. Replies that have not begun go to the new ranks."""
        client = self._client
        if client.is_attached and not client.state.silent_s:
            await client.load(self.settings.engine, restart=True)
        else:
            await client.start(self.settings.engine, self._keep_warm_s, force=client.needs_force or client.is_attached)

    async def reload(self) -> None:
        """Load the model's files again if they have changed, without waiting for the next message to do that."""
        await self._load(self.settings.engine)

    async def change(self, values: Values) -> None:
        """Change settings, and have the engine load what they need. If that fails, go back to the previous ones."""
        values = self.with_implied(values)
        if values.get("chat_template"):
            read_template(self.settings.changed(values).templating.chat_template)
        if values.get("json_schema"):
            self.settings.changed(values).read_schema()
        if self.settings.changed(values).engine == self.settings.engine and not values.keys() & {"model", "adapter"}:
            self._apply(values)
            return
        async with self._changing_engine:  # Otherwise a second change would be made without the first.
            undo, was_loaded = self.settings.values_to_undo(values), self._client.state.loaded is not None
            await self._load(wanted := self.settings.changed(values).engine)
            self._apply(values)
        problem = (await self._client.wait_until_ready()).problem
        superseded = self.settings.engine != wanted  # Another change came in while the model was loading.
        if problem and was_loaded and not superseded and self._client.is_attached:
            self._apply(undo)
            await self._load(self.settings.engine)
            raise Failure(f"{problem.cause}\nThe previous settings are being loaded again.", problem.fix)

    async def use(self, settings: Settings) -> None:
        """Run with these settings for a while, and wait until the model has loaded. The chat does not record them."""
        if settings.engine.model is None and self._default_model:  # They date from before the default model loaded.
            settings = settings.inheriting({"model": self._default_model})
        async with self._changing_engine:
            before, self.settings, client, wanted = self.settings, settings, self._client, settings.engine
            own = self._users_options or before.engine
            self._users_options = None if wanted == own else own
            try:
                if not client.is_attached:
                    await client.start(wanted, self._keep_warm_s, check=partial(_check_names, wanted))
                elif wanted != before.engine or client.state.problem:
                    await client.load(wanted)
            except Failure:
                self.settings = before
                raise
        await client.wait_until_loaded()

    def with_implied(self, values: Values) -> Values:
        """Return `values` together with the other settings that must change when they do."""
        loaded = self._client.state.loaded
        if "model" in values:
            return dict.fromkeys(OF_ONE_MODEL) | values
        if "adapter" in values and loaded and loaded.setup.adapter == loaded.options.model:
            # The current adapter was given as the model, so `model` must now name its base model.
            return {"model": loaded.setup.model, "revision": None} | values
        return values

    def record_loaded(self, loaded: Loaded) -> None:
        """Remember the model and the adapter that the engine has loaded."""
        model = loaded.options.model or loaded.setup.model
        if self._users_options in (None, loaded.options):
            remember(model=model)
        if (adapter := loaded.setup.adapter) and adapter not in self.adapters:
            self.adapters.append(adapter)
        if self.settings.engine.model is None:
            self.settings, self._default_model = self.settings.inheriting({"model": model}), model

    def _apply(self, values: Values) -> None:
        self.settings, self._users_options = self.settings.changed(values), None
        self._on_change(values)

    async def _load(self, wanted: EngineOptions) -> None:
        """A loaded engine checks new options before it unloads anything. For one that is loading, catch a typo here."""
        client = self._client
        if not client.state.loaded:
            await _check_names(wanted, self.settings.engine)
        if not client.is_attached:
            await client.start(wanted, self._keep_warm_s)
            return
        if self._replies and client.state.loaded and not client.state.trouble:
            self._on_notice("The change waits for this reply to end. Esc ends it now.")
        await client.load(wanted)

    @property
    def _keep_warm_s(self) -> float:
        return 60 * self.settings.preferences.keep_warm_minutes if self._keep_warm else 0


async def _check_names(wanted: EngineOptions, current: EngineOptions) -> None:
    """Raise Failure if a newly named model or adapter cannot be found, so that a typo does not end the engine."""
    from tpuchat.catalog.locate import locate  # Importing it here keeps it from delaying the app's first paint.

    if wanted.model and (wanted.model, wanted.revision) != (current.model, current.revision):
        await asyncio.to_thread(locate, wanted.model, wanted.revision)
    if wanted.adapter and wanted.adapter != current.adapter:
        await asyncio.to_thread(locate, wanted.adapter)


async def running_options() -> EngineOptions | None:
    """Return the options of the engine that is running or loading, if there is one."""
    with suppress(Unusable):
        if connection := await connect():
            connection.close()
            return connection.status.options if connection.status.running else None
    return None
