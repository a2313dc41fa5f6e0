"""Starts and restarts the engine so that it matches the current settings."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from tpuchat.catalog.source import locate
from tpuchat.client.connection import Unusable, connect
from tpuchat.client.engine_client import EngineClient
from tpuchat.config.settings import Settings, Values, remember
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import Preflight
from tpuchat.protocol.records import Loaded
from tpuchat.session.replies import ReplyQueue


class EngineController:
    """Owns the settings, and reloads the model when one of the engine's options changes."""

    def __init__(
        self,
        settings: Settings,
        client: EngineClient,
        replies: ReplyQueue,
        *,
        keep_warm: bool,
        on_notice: Callable[[str], None],
        on_system_prompt: Callable[[str | None], None],
    ) -> None:
        self.settings = settings
        self.adapters: list[str] = []  # Every adapter that has been loaded in this run.
        self._client = client
        self._replies = replies
        self._keep_warm = keep_warm
        self._on_notice = on_notice
        self._on_system_prompt = on_system_prompt

    async def start(self, chat_model: str) -> None:
        """Start an engine or attach to the running one, without waiting for the model to load.

        If the user named no model, use `chat_model`, which is the model of a continued chat or else empty. If the
        running engine has a suitable model, also adopt its options, except those that the user set.
        """
        if "model" not in self.settings.chosen:
            with suppress(Unusable):
                if connection := await connect():
                    connection.close()
                    if chat_model in ("", connection.status.options.model):
                        self.settings = self.settings.adopting(connection.status.options)
            if chat_model:
                self.settings = self.settings.inheriting({"model": chat_model})
        await self._client.start(self.settings.engine, self._keep_warm_s)

    async def restart(self, force: bool = False) -> None:
        """Stop the engine and start one with the current settings. Replies that have not begun go to the new one."""
        self._replies.engine_lost()
        await self._client.close(keep=False)
        await self._client.start(self.settings.engine, self._keep_warm_s, force)

    async def change(self, values: Values) -> None:
        """Change settings, and restart the engine if they need it. If that fails, go back to the previous ones."""
        values = self.with_implied(values)
        if (wanted := self.settings.changed(values).engine) != self.settings.engine:
            await self._preflight(wanted)
        before, self.settings = self.settings, self.settings.changed(values)
        if "system" in values:
            self._on_system_prompt(self.settings.preferences.system)
        if (wanted := self.settings.engine) == before.engine:
            return
        was_loaded = self._client.state.loaded is not None
        await self.restart()
        problem = (await self._client.wait_until_ready()).problem
        superseded = self.settings.engine != wanted  # Another change came in while the model was loading.
        if problem and was_loaded and not superseded:
            self.settings = self.settings.changed(before.values_to_undo(values))
            await self.restart()
            raise Failure(f"{problem.cause}\nThe previous settings are being loaded again.", problem.fix)

    def with_implied(self, values: Values) -> Values:
        """Return `values` together with the other settings that must change when they do."""
        loaded = self._client.state.loaded
        if "model" in values:  # Reset the settings that belong to the previous model.
            return dict.fromkeys(("revision", "tp_rules", "trust_remote_code", "adapter")) | values
        if "adapter" in values and loaded and loaded.setup.adapter == loaded.options.model:
            # The current adapter was given as the model, so `model` must now name its base model.
            return {"model": loaded.setup.model, "revision": None} | values
        return values

    def record_loaded(self, loaded: Loaded) -> str:
        """Remember the model and the adapter that the engine has loaded, and return the model's name."""
        model = loaded.options.model or loaded.setup.model
        remember(model=model)
        if (adapter := loaded.setup.adapter) and adapter not in self.adapters:
            self.adapters.append(adapter)
        if self.settings.engine.model is None:
            self.settings = self.settings.inheriting({"model": model})
        return model

    async def _preflight(self, wanted: EngineOptions) -> None:
        """Check new options before unloading the model, so that a typo does not cost a reload."""
        current, engine = self.settings.engine, self._client.state
        same_hardware = (wanted.device, wanted.hosts) == (current.device, current.hosts)
        if engine.loaded and not engine.trouble and same_hardware:
            if self._replies:
                self._on_notice("The change waits for this reply to end. Esc ends it now.")
            await self._client.ask(Preflight(wanted), type(None))
        elif wanted.model and (wanted.model, wanted.revision) != (current.model, current.revision):
            await asyncio.to_thread(locate, wanted.model, wanted.revision)

    @property
    def _keep_warm_s(self) -> float:
        return 60 * self.settings.preferences.keep_warm_minutes if self._keep_warm else 0
