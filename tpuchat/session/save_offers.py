"""The ways in which the settings that are in effect could be saved to the config file."""

from collections.abc import Iterable
from dataclasses import dataclass

from tpuchat.config import saving
from tpuchat.config.chat_settings import CODE_PERMISSIONS
from tpuchat.config.settings import UNSET_BY_OFF, Settings, Values
from tpuchat.session.setting_sources import SECRET, Sourced

# A secret, or permission to run code, is saved only when it is the setting that is selected. The Sharding screen saves
# the overrides, with the chip count that they were checked for.
_NEVER_WITH_OTHERS = (SECRET, *CODE_PERMISSIONS, "tp_rules")


@dataclass(frozen=True)
class SaveOffer:
    values: Values
    model: str | None  # None stands for the top level of the file.

    @property
    def place(self) -> str:
        return "for this model" if self.model else "for all models"


def save_offers(settings: Settings, selected: Sourced, every: Iterable[Sourced]) -> list[SaveOffer]:
    """Offer to save the selected setting, or all that are unsaved, for this model or for all models."""
    unsaved = [setting for setting in every if setting.is_unsaved and setting.field.name not in _NEVER_WITH_OTHERS]
    models = [settings.engine.model, None] if settings.engine.model else [None]
    offers: list[SaveOffer] = []
    for batch in ([selected] if selected.is_given else [], unsaved):
        for model in models:
            values = {
                setting.field.name: _to_save(settings, setting)
                for setting in batch
                if not saving.obstacle(setting.field.name, setting.value, for_every_model=model is None)
            }
            if values and (offer := SaveOffer(values, model)) not in offers:
                offers.append(offer)
    return offers


def _to_save(settings: Settings, setting: Sourced) -> object:
    """A path is saved in full, so that it means the same from any folder."""
    name = setting.field.name
    return (settings.values[name] or "off") if name in UNSET_BY_OFF else setting.value
