"""Loads the built-in themes and the user's own, which are TOML files in the same format."""

import os
from pathlib import Path
from tomllib import loads

import msgspec
from textual.color import Color, ColorParseError
from textual.theme import Theme

from tpuchat import paths
from tpuchat.errors import Failure, nearest
from tpuchat.files import read_text

DEFAULT = "dark"
# Each chip has a colour, as the variables chip-0 to chip-7. None is the red of an error.
_CHIPS_ON_DARK = ("#8ab4f8", "#81c995", "#c58af9", "#fcad70", "#78d9ec", "#ff8bcb", "#c6d870", "#d7b899")
_CHIPS_ON_LIGHT = ("#1759c4", "#16702f", "#7b2fbe", "#a84b00", "#00707e", "#b0206f", "#5d6b00", "#77553a")
_CHIPS_IN_ANSI = tuple(
    f"ansi_{shade}{hue}" for shade in ("", "bright_") for hue in ("cyan", "green", "magenta", "blue")
)


class Palette(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The keys of a theme file."""

    dark: bool = True
    ansi: bool = False  # Use the terminal's own 16 colours.
    background: str
    surface: str
    panel: str
    foreground: str
    muted: str
    primary: str
    secondary: str
    accent: str
    success: str
    warning: str
    error: str


def load_all(can_blend: bool = True) -> tuple[dict[str, Theme], list[str]]:
    """Return the themes by file name, and a warning for each file that could not be loaded.

    `can_blend` is false for a terminal with 256 colours.
    """
    themes, warnings = {}, []
    for path in (*sorted(Path(__file__).parent.glob("*.toml")), *sorted(paths.themes_folder().glob("*.toml"))):
        try:
            themes[path.stem] = _load(path, can_blend)
        except (Failure, ValueError) as error:
            warnings.append(f"Skipped the theme {path}: {error}")
    return themes, warnings


def _load(path: Path, can_blend: bool) -> Theme:
    table = loads(read_text(path))
    for key in table.keys() - set(Palette.__struct_fields__):
        raise ValueError(f"there is no key {key!r}. {nearest(key, Palette.__struct_fields__)}")
    palette = msgspec.convert(table, Palette)
    colours = {name: value for name, value in msgspec.structs.asdict(palette).items() if isinstance(value, str)}
    for name, colour in colours.items():
        try:
            Color.parse(colour)  # Textual would accept it now, and crash when the theme is applied.
        except ColorParseError:
            raise ValueError(f"{name} is {colour!r}, which is not a colour such as #8ab4f8 or ansi_blue.") from None
    muted = colours.pop("muted")
    few_colours = palette.ansi or "NO_COLOR" in os.environ
    cursor_row = f"{palette.primary} 25%" if can_blend else "#303030" if palette.dark else "#d7d7ff"
    on_primary = "ansi_black" if palette.ansi else palette.background
    # Use the palette's colours for text unchanged. Textual would tint them, which lowers their contrast.
    variables = {
        f"text-{name}": colours[name] for name in ("primary", "secondary", "accent", "success", "warning", "error")
    }
    chip_colours = _CHIPS_IN_ANSI if palette.ansi else _CHIPS_ON_DARK if palette.dark else _CHIPS_ON_LIGHT
    variables |= {f"chip-{index}": colour for index, colour in enumerate(chip_colours)}
    variables |= {
        "text": palette.foreground,
        "text-muted": muted,
        "border": palette.primary,
        "border-blurred": muted,
        "block-cursor-background": palette.primary,
        "block-cursor-foreground": on_primary,
        # A translucent cursor bar keeps the row's own colours legible, but needs more than 16 colours.
        "cursor-row-background": "transparent" if few_colours else cursor_row,
        "cursor-row-style": "bold underline" if few_colours else "bold",
        "footer-key-foreground": palette.primary,
        "footer-background": palette.surface,
        "scrollbar": muted,
        "scrollbar-background": palette.background,
        "ansi-background": "ansi_black" if palette.dark else "ansi_bright_white",
        "ansi-foreground": "ansi_white" if palette.dark else "ansi_black",
    }
    return Theme(path.stem, dark=palette.dark, ansi=palette.ansi, text_alpha=1, variables=variables, **colours)  # type: ignore[arg-type]
