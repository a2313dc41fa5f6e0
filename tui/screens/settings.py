"""The Settings screen (F7), which lists every setting with its value and source."""

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Static

from tpuchat.config.fields import FIELDS, Field
from tpuchat.config.templates import format_arguments
from tpuchat.protocol.options import EngineOptions
from tpuchat.text import one_line
from tpuchat.tui import actions
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.screens.dialogs import AskText, Choose
from tpuchat.tui.screens.page import ListPage

_SHOWN = [field for field in FIELDS.values() if field.name != "tp_rules"]  # The Sharding screen edits tp_rules.


class SettingsScreen(ListPage):
    HEADING = "Settings"
    BINDINGS = [Binding("enter", "edit", "Change"), Binding("delete,backspace", "reset", "Reset")]

    def body(self) -> ComposeResult:
        yield self.options
        yield Static(classes="detail")

    def on_mount(self) -> None:
        self._fill()

    def on_option_list_option_highlighted(self) -> None:
        field = self._field
        reloads = " Changing it reloads the model." if field.owner is EngineOptions else ""
        self.query_one(".detail", Static).update(plain(f"{field.description}: {field.expects}.{reloads}"))

    def action_edit(self) -> None:
        self.run_in_background(self._edit)

    def action_reset(self) -> None:
        self._set(self._field, "")

    @property
    def _field(self) -> Field:
        return _SHOWN[self.options.highlighted or 0]

    async def _edit(self) -> None:
        field, current = self._field, self._value(self._field)[0]
        choices = ("on", "off") if field.is_switch else field.choices
        if field.name == "theme":
            choices = tuple(self.app.available_themes)
        dialog = Choose(field.name, choices, current) if choices else AskText(f"{field.name}: {field.expects}", current)
        if (typed := await self.app.push_screen_wait(dialog)) is not None and typed != current:
            self._set(field, typed)

    def _set(self, field: Field, typed: str) -> None:
        async def change() -> None:
            await actions.set_value(self.chat_app, f"{field.name} {typed}")
            self._fill()

        self.chat_app.run_in_background(change)  # Run it on the app, since a reload may outlast this screen.
        self.set_timer(0.5, self._fill)

    def _fill(self) -> None:
        index = self.options.highlighted or 0
        rows = [(field.name, *self._value(field)) for field in _SHOWN]
        self.options.set_options(
            plain(f"{name:<20}{one_line(value, 40):<42}") + plain(source, MUTED) for name, value, source in rows
        )
        self.options.highlighted = index

    def _value(self, field: Field) -> tuple[str, str]:
        """Return a setting's value as the user would type it, and where that value comes from."""
        settings, loaded = self.session.settings, self.session.engine.loaded
        value = settings.values.get(field.name, field.default)
        saved = settings.general | settings.by_model.get(settings.engine.model or "", {})
        source = "set here" if field.name in settings.chosen else "saved" if field.name in saved else ""
        if field.name in ("theme", "system"):
            value = self.app.theme if field.name == "theme" else self.session.conversation.chat.system
        elif value is None and loaded:
            value = getattr(loaded.sampling, field.name, getattr(loaded.setup, field.name, None))
            source = "" if value is None else "model default"
        if isinstance(value, tuple):
            return " ".join('"' + str(word).replace("\n", "\\n") + '"' for word in value), source
        if field.name == "template_args":
            return format_arguments(value), source
        if field.is_switch:
            return "on" if value else "off", source
        return "" if value is None else str(value), source
