"""Finds, validates and attaches PEFT adapters.

On one chip an adapter stays separate from the base weights. For a group, or for int8, it is merged into them first.
"""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from tpuchat import paths
from tpuchat.catalog import tensors
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.source import Source, locate
from tpuchat.config.settings import model_key
from tpuchat.engine.loading import hot_swap
from tpuchat.errors import BadInput, Failure, install_hint, summarize
from tpuchat.protocol.options import EngineOptions

CONFIG = "adapter_config.json"


def locate_with_base(
    model: str, options: EngineOptions, adapter_commit: str | None = None
) -> tuple[Source, Source | None]:
    """Return the base model and the adapter, if any. The adapter may be given by `--adapter` or as the model."""
    source = locate(model, options.revision, options.trust_remote_code)
    adapter = locate(options.adapter, adapter_commit) if options.adapter else None
    if adapter and not adapter.has(CONFIG):
        raise BadInput(f"{adapter.name} has no {CONFIG}, so it is not a PEFT adapter.", "Give it as the model.")
    if not source.is_adapter:
        return source, adapter
    fix = f"Give the base as the model, with --adapter {model}."
    if not (base := declared_base(source)):
        raise BadInput(f"The adapter {model} does not name its base model.", fix)
    try:
        found = locate(model_key(base), source.table(CONFIG).get("revision"), options.trust_remote_code)
    except Failure as failure:
        raise BadInput(f"The base of the adapter {model} is not available. {failure.problem.cause}", fix) from failure
    return found, adapter or source


def declared_base(adapter: Source) -> str:
    """Return the base model that the adapter's config names, or "" if it names none."""
    return str(adapter.table(CONFIG).get("base_model_name_or_path") or "")


def check(adapter: Source, base: Source, skeleton: Any) -> dict[str, float] | None:
    """Raise BadInput unless the adapter fits the base model. `skeleton` is that model on the meta device.

    This runs before any weights are loaded. peft itself would only warn about unmatched weights, and then skip them.
    For an adapter that can be hot-swapped, it returns the scale of each layer.
    """
    if importlib.util.find_spec("peft") is None:
        raise BadInput("Adapters need peft.", install_hint("adapters"))
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    except Exception as error:
        raise BadInput(
            f"{CONFIG} of {adapter.name} is not valid: {summarize(error)}", adapter.repair_hint(CONFIG)
        ) from error
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        cause = f"{adapter.name} is a kind of adapter ({config.peft_type.value}) that works on the prompt."
        raise BadInput(cause, "Only those that work on weights, such as LoRA, DoRA and IA3, can be used here.")

    def wrong_base(how: str) -> BadInput:
        declared = declared_base(adapter)
        fix = (
            f"It was trained on {declared}."
            if declared and declared != base.name
            else "Load the model it was trained on."
        )
        return BadInput(f"The adapter {adapter.name} does not fit {base.name}: {how}", fix)

    base_shapes = {name: list(weight.shape) for name, weight in skeleton.state_dict().items()}
    try:
        with torch.device("meta"):
            adapted = peft.get_peft_model(skeleton, config, low_cpu_mem_usage=True)
        state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    except ValueError as error:
        raise wrong_base(summarize(error, 200)) from error
    needed, saved = {name: list(weight.shape) for name, weight in state.items()}, _saved_shapes(adapter)
    for name in sorted(needed.keys() | saved.keys()):
        # An adapter may also carry whole layers of the base, such as its embedding.
        base_name = name.removeprefix("base_model.model.").replace(".base_layer", "")
        if (wanted := needed.get(name, base_shapes.get(base_name))) != saved.get(name):
            raise wrong_base(
                f"{base_name} is {saved.get(name, 'missing')} in it, and the model takes {wanted or 'none'}."
            )
    return hot_swap.plain_scales(adapted, set(saved))


def _saved_shapes(adapter: Source) -> dict[str, list[int]]:
    [name] = adapter.weight_files()
    if name.endswith(".safetensors"):
        return {tensor.name: tensor.shape for tensor in tensors.read_header(adapter, name)}
    fetch_weights(adapter, lambda *_: None)
    saved = torch.load(adapter.folder / name, map_location="meta", weights_only=True)
    return {key: list(weight.shape) for key, weight in saved.items()}


def attach(model: Any, adapter: Source) -> Any:
    """Add the adapter to `model` in place, and return peft's wrapper around it."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, str(adapter.folder), torch_device="cpu")


def merged_folder() -> Path:
    """Return the folder for the copy of the model that has the adapter merged in."""
    return paths.scratch_folder() / "merged"
