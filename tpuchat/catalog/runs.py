"""The checkpoints in a training run's folder."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tpuchat.catalog import contents, gcs, weight_files
from tpuchat.catalog.locate import locate_files
from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput

FINAL = "final"  # The name of a model that was saved at the top of the run's folder.
_STEP = re.compile(r"(?:checkpoint|ckpt|step|iter|epoch)[-_=]?(\d+)$|^(\d+)$")


class SavedCheckpoint(NamedTuple):
    name: str
    model: str  # What to load it by.
    step: int | None


def checkpoints_of_run(model: str) -> list[SavedCheckpoint]:
    """List a local or a bucket's folder by step, with the model at its top last. Anything else is no run."""
    if gcs.is_url(model) and not model.endswith(".gguf"):
        source = locate_files(model, with_code=False, is_enough=lambda copy: copy.is_whole)
    elif Path(model).is_absolute() and Path(model).is_dir():
        source = Source(model, Path(model))
    else:
        return []
    inside = [SavedCheckpoint(name, f"{model}/{name}", _step(source, name)) for name in contents.checkpoints_in(source)]
    if not (source.is_adapter or weight_files.of_model(source)):
        return inside
    # Beside a model, a folder with no step is more likely its export for another runtime.
    inside = [one for one in inside if one.step is not None]
    return (
        [*inside, SavedCheckpoint(FINAL, model, next(_recorded_step(source, "trainer_state.json"), None))]
        if inside
        else []
    )


def _step(source: Source, folder: str) -> int | None:
    from_name = int(found[1] or found[2]) if (found := _STEP.search(folder)) else None
    return next(_recorded_step(source, f"{folder}/trainer_state.json"), from_name)


def _recorded_step(source: Source, file: str) -> Iterator[int]:
    with suppress(BadInput):  # The trainer may be writing its state just now, or the file may be in the bucket only.
        if isinstance(step := source.table(file).get("global_step"), int):
            yield step
