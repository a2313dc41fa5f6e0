"""The Settings screen (F7), which lists every setting with its value and source, and saves it to the config."""

from functools import partial

from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets.option_list import Option

from tpuchat import paths, themes
from tpuchat.config import saving
from tpuchat.config.chat_settings import CODE_PERMISSIONS
from tpuchat.config.settings import Values, forget
from tpuchat.session.save_offers import SaveOffer, save_offers
from tpuchat.session.setting_sources import SECRET, Source, Sourced, trace
from tpuchat.tui import actions, setting_text
from tpuchat.tui.paint import MUTED
from tpuchat.tui.screens.dialogs import AskText, Choose, Confirm
from tpuchat.tui.screens.editing_page import EditingPage
from tpuchat.tui.setting_text import GROUPS
from tpuchat.tui.widgets.drawn import Drawn
from tpuchat.tui.wrapping import wrap_paragraphs

_ROWS = [row for group, names in GROUPS.items() for row in (group, *names)]


class SettingsScreen(EditingPage):
    HEADING = "Settings"
    BINDINGS = [
        Binding("enter", "edit", "Change"),
        Binding("delete,backspace", "reset", "Reset"),
        Binding("s", "save", "Save"),
        Binding("left", "jump(-1)", "Previous or next group", key_display="←→"),
        Binding("right", "jump(1)", show=False),
    ]
    DEFAULT_CSS = """
    SettingsScreen {
        #setting-columns { height: 1; padding: 0 1; }
        /* A fixed height, so that the list does not shrink under the cursor as it moves. */
        #setting-detail { height: 4; padding: 0 1; border-top: solid $border-blurred; border-title-style: bold;
                          border-title-color: $text-primary; }
        OptionList > .option-list--option-disabled { color: $text; }
        &.narrow #setting-detail { height: 5; }
        &.short #setting-detail { display: none; }
    }
    """

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._columns = Drawn(lambda _: [setting_text.column_titles(self._width)], id="setting-columns")
        self._detail = Drawn(
            lambda width: wrap_paragraphs(setting_text.explanation(self._selected), width), "setting-detail"
        )
        self._rows = [Content("")] * len(_ROWS)
        self.options.add_options(Option(Content(""), disabled=name in GROUPS) for name in _ROWS)
        self.options.highlighted = 1

    def body(self) -> ComposeResult:
        yield from (self._columns, self.options, self._detail)

    def redraw(self) -> None:
        self.set_class(self.size.height < 14, "short")
        self.set_class(self.size.width < 120, "narrow")
        settings, width = self._settings, self._width
        for index, name in enumerate(_ROWS):
            row = setting_text.group_heading(name, width) if name in GROUPS else setting_text.row(settings[name], width)
            if not row.is_same(self._rows[index]):
                self._rows[index] = row
                self.options.replace_option_prompt_at_index(index, row)
        if self._detail.border_title != (title := f" {_ROWS[self.options.highlighted or 1]} "):
            self._detail.border_title = title
        self._columns.redraw()
        self._detail.redraw()

    async def action_move_in_list(self, action: str) -> None:
        await super().action_move_in_list(action)
        self._go_to(self.options.highlighted or 1)  # PageUp finds no setting above the first heading.

    def action_jump(self, by: int) -> None:
        starts = [index + 1 for index, name in enumerate(_ROWS) if name in GROUPS]
        group = sum(start <= (self.options.highlighted or 1) for start in starts) - 1
        start = starts[(group + by) % len(starts)]
        self.options.scroll_to(y=start - 1, animate=False, immediate=True)
        self._go_to(start)

    def action_edit(self) -> None:
        setting = self._selected
        field = setting.field
        current = "" if field.name == SECRET else setting.typed(setting.value)

        def accept(typed: str | None) -> None:
            if typed is not None and typed != current:
                self.change(partial(actions.set_value, self.chat_app, f"{field.name} {typed}"))

        choices = ("on", "off") if field.is_switch else field.choices
        if field.name == "theme":
            choices = tuple(self.app.available_themes)
        if choices:
            self.app.push_screen(Choose(f"{field.name}: {field.description}.", choices, current), accept)
        else:
            self.app.push_screen(AskText(f"{field.name}: {setting_text.about(field)}", current), accept)

    def action_reset(self) -> None:
        """Drop the value that is in effect, so that the next one down applies. A saved one is removed after asking."""
        setting = self._selected
        name, source = setting.field.name, setting.source
        if name == "model":
            self.say("The model cannot be reset. Press Enter to name another.", MUTED)
        elif not setting.is_given:
            self.say(f"You have not set {name}, so there is nothing to reset.", MUTED)
        elif source in (Source.MODEL_SECTION, Source.TOP_LEVEL):
            model = self.session.settings.engine.model if source is Source.MODEL_SECTION else None

            async def remove() -> None:
                self._write({name: None}, model)
                await self._reset(name)
                self.say(f"✓ Removed {name} from {paths.config_file()}")

            question = f"{name} is {source.value}. Remove it from {paths.config_file()}?"
            self.app.push_screen(Confirm(question), lambda agreed: self.change(remove) if agreed else None)
        else:
            self.change(partial(self._reset, name))

    def action_save(self) -> None:
        settings, selected = self._settings, self._selected
        offers = {
            f"{offer.place.capitalize()}: {', '.join(offer.values)}": offer
            for offer in save_offers(self.session.settings, selected, settings.values())
        }
        if not offers:
            self.say("There is nothing to save. Press Enter to change a setting.", MUTED)
            return

        async def save(offer: SaveOffer) -> None:
            self._write(offer.values, offer.model)
            self._report_saved(offer)

        def accept(label: str | None) -> None:
            if label:
                self.change(partial(save, offers[label]))

        question = f"Save to {paths.config_file()}"
        if (name := selected.field.name) in CODE_PERMISSIONS and selected.value:
            question += f"\nWith {name} saved, code from the Hub runs whenever this model loads, without asking."
        self.app.push_screen(Choose(question, list(offers)), accept)

    @property
    def _settings(self) -> dict[str, Sourced]:
        session = self.session
        in_use = {"theme": self.app.theme, "default_theme": themes.DEFAULT}
        return trace(session.settings, session.engine.loaded, system=session.conversation.chat.system, **in_use)

    @property
    def _selected(self) -> Sourced:
        return self._settings[_ROWS[self.options.highlighted or 1]]

    @property
    def _width(self) -> int:
        return max(self.size.width - 3, 10)  # The list has padding and a scrollbar.

    def _go_to(self, index: int) -> None:
        self.options.highlighted = index
        if _ROWS[index - 1] in GROUPS and self.options.scroll_y >= index and self.options.size.height > 1:
            self.options.scroll_to(y=index - 1, animate=False, immediate=True)  # Keep the group's heading in view.

    async def _reset(self, name: str) -> None:
        await self.session.change({name: None})
        if name == "theme":
            controller = self.session.controller
            forget("theme")
            controller.settings = controller.settings.forgetting("theme")
            wanted = controller.settings.preferences.theme
            self.app.theme = wanted if wanted in self.app.available_themes else themes.DEFAULT

    def _write(self, values: Values, model: str | None) -> None:
        self.session.controller.settings = saving.save(self.session.settings, values, model)

    def _report_saved(self, offer: SaveOffer) -> None:
        settings, warnings = self._settings, []
        outranked = [name for name in offer.values if Source.MODEL_SECTION in settings[name].layers]
        if outranked and not offer.model:
            warnings.append(f"This model has its own saved {', '.join(outranked)}, which it uses from the next start.")
        if SECRET in offer.values and saving.is_readable_by_others():
            warnings.append("Other users may be able to read that file. Make it private with chmod 600.")
        saved = f"✓ Saved {', '.join(offer.values)} {offer.place} in {paths.config_file()}"
        self.say("\n".join([saved, *warnings]), "$text-warning" if warnings else "$text-success")
