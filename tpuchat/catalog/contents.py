"""Tells the user what a folder holds besides the model that is loaded, or instead of one."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tpuchat.catalog import foreign_formats, weight_files
from tpuchat.catalog.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tpuchat.errors import BadInput
from tpuchat.text import natural_order, plural

if TYPE_CHECKING:
    from tpuchat.catalog.source import Source

_CHECKPOINT_MARKERS = ("config.json", ADAPTER_CONFIG, "trainer_state.json")
_MOST_LISTED = 8


def notices(source: "Source", used_elsewhere: Collection[str] = ()) -> Iterator[str]:
    """Name the files that are loaded, if the folder holds other weights that the user may have meant."""
    used = weight_files.chosen(source)
    if others := [name for name in weight_files.left_over(source) if name not in used_elsewhere]:
        yield f"Loading {_listing(used)} from {source.name}. Not used: {_listing(others)}."
    # A Hub repo often has a config.json in a subfolder for another runtime, which is no checkpoint.
    if used and not source.gguf and (inside := _subfolders_with(source, (ADAPTER_CONFIG, "trainer_state.json"))):
        yield f"Loading the weights at the top of {source.name}, not those in {_listing(inside)}."


def refusal_without_config(source: "Source") -> BadInput:
    if any(map(source.has, ADAPTER_WEIGHTS)):
        cause = f"{source.name} has an adapter's weights, but no {ADAPTER_CONFIG}."
        return BadInput(cause, "Save the adapter with peft's save_pretrained, which writes both.")
    if found := weight_files.of_model(source):
        cause = f"{source.name} has weights in {found[0]}, but no config.json."
        return BadInput(cause, "Copy the config.json of the model that was trained into that folder.")
    fix = "Give a model that was saved with transformers' save_pretrained."
    cause = f"{source.name} has no config.json, so it is not a transformers model."
    return _refusal_of_other_contents(source) or BadInput(cause, fix)


def refusal_without_weights(source: "Source") -> BadInput:
    if reason := source.fallback_reason:
        return BadInput(f"{source.name} is only partly downloaded. {reason.cause}", reason.fix)
    if refusal := _refusal_of_other_contents(source):
        return refusal
    fix = f"It needs {ADAPTER_WEIGHTS[0] if source.is_adapter else 'model.safetensors, or shards and their index'}."
    if others := _misnamed_weights(source):
        cause = f"{source.name} has no weights under a name that can be loaded, though it has {_listing(others)}."
        return BadInput(cause, f"{fix} A state dict from torch.save loads if you name it pytorch_model.bin.")
    return BadInput(f"{source.name} has no weights.", fix)


def checkpoints_in(source: "Source") -> list[str]:
    """Return the subfolders that hold a checkpoint, in the order of their steps."""
    return _subfolders_with(source, _CHECKPOINT_MARKERS)


def has_other_weights(source: "Source") -> bool:
    """Whether a folder with nothing to load has weights in some other form, rather than just a config."""
    return bool(_misnamed_weights(source) or _refusal_of_other_contents(source))


def _misnamed_weights(source: "Source") -> list[str]:
    return sorted(name for name in source.files() if name.endswith((".safetensors", ".pt", ".pth", ".ckpt")))


def _refusal_of_other_contents(source: "Source") -> BadInput | None:
    """Return an error if the folder holds a format that needs converting, or checkpoints in its subfolders."""
    inside = checkpoints_in(source)
    own_files = (name for name in source.files(depth=2) if name.partition("/")[0] not in inside)
    has_config = source.has("config.json") or source.has(ADAPTER_CONFIG)
    if refusal := foreign_formats.refusal(source.name, own_files, has_config):
        return refusal
    if not inside:
        return None
    cause = f"{source.name} is not a model itself, but holds {plural(len(inside), 'checkpoint')}: {_listing(inside)}."
    with suppress(BadInput):  # The trainer may be writing its state just now, or the file may be on the Hub only.
        best = Path(str(source.table(f"{inside[-1]}/trainer_state.json").get("best_model_checkpoint"))).name
        if best in inside:
            return BadInput(cause, f"Name one of them. The trainer's best is {source.name}/{best}.")
    return BadInput(cause, f"Name one of them, such as {source.name}/{inside[-1]}.")


def _subfolders_with(source: "Source", markers: tuple[str, ...]) -> list[str]:
    """Return the subfolders that have one of these files, with checkpoint-900 before checkpoint-1000."""
    paths = map(Path, source.files(depth=2))
    found = {path.parts[0] for path in paths if len(path.parts) == 2 and path.name in markers}
    return sorted(found, key=natural_order)


def _listing(names: list[str]) -> str:
    """Join names with commas, leaving out the middle of a long list."""
    half = _MOST_LISTED // 2
    return ", ".join(names if len(names) <= _MOST_LISTED else [*names[:half], "…", *names[-half:]])
