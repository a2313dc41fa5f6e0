"""Finds, validates and attaches PEFT adapters.

On one chip an adapter stays separate from the base weights. For a group, or for int8, it is merged into them first.
"""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from tpuchat.catalog import contents
from tpuchat.catalog.download import OnProgress, no_progress
from tpuchat.catalog.locate import locate
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.config.settings import model_key
from tpuchat.engine.loading import adapter_weights, embeddings, hf_config, hot_swap, leftovers, peft_keys, wrappers
from tpuchat.errors import BadInput, Failure, install_hint, summarize
from tpuchat.protocol.options import EngineOptions


class Fit(NamedTuple):
    """How an adapter goes onto its base model."""

    lora_scales: dict[str, float] | None = None  # By layer. None unless it is a LoRA that can be hot-swapped.
    vocabulary: int | None = None  # The size that the base's embeddings are resized to first, if they are.
    unties: bool = False  # Whether it changes the embedding or the output layer of a base that ties them.
    notices: tuple[str, ...] = ()


def locate_with_base(
    model: str, options: EngineOptions, adapter_commit: str | None = None, on_update: OnProgress | None = None
) -> tuple[Source, Source | None]:
    """Return the base model and the adapter, if any. The adapter may be given by `--adapter` or as the model.

    `on_update` is as for `locate`. An adapter is small, so a cached one is always brought up to date.
    """
    trusted, adapter = options.trust_remote_code, None

    def require_readable_config(update: Source) -> None:
        """A new version may need a newer transformers, and must not replace a cached one that works."""
        if not (update.is_adapter or update.gguf):
            hf_config.read_config(update, trusted)

    find = partial(locate, with_code=trusted, on_update=on_update, check_update=require_readable_config)
    source = find(model, options.revision)
    if options.adapter:
        adapter = locate(options.adapter, adapter_commit, as_adapter=True, on_update=on_update or no_progress)
    if adapter and not adapter.has(ADAPTER_CONFIG):
        raise BadInput(f"{adapter.name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.", "Give it as the model.")
    if not source.is_adapter:
        return source, adapter or leftovers.adapter_beside(source)
    source.weight_files()  # A run's folder may have the adapter's config, with its weights only in the checkpoints.
    fix = f"Give the base as the model, with --adapter {model}."
    if not (base := declared_base(source)):
        raise BadInput(f"The adapter {model} does not name its base model.", fix)
    try:
        found = find(model_key(base), source.table(ADAPTER_CONFIG).get("revision"))
    except Failure as failure:
        raise BadInput(f"The base of the adapter {model} is not available. {failure.problem.cause}", fix) from failure
    if found.is_adapter:
        raise BadInput(f"The base that the adapter {model} names, {found.name}, is an adapter too.", fix)
    return found, adapter or source


def declared_base(adapter: Source) -> str:
    """Return the base model that the adapter's config names, or "" if it names none."""
    return str(adapter.table(ADAPTER_CONFIG).get("base_model_name_or_path") or "")


def needs_vision_tower(adapter: Source) -> bool:
    """Whether the adapter was trained on a model with its vision tower, in which the text layers have longer names."""
    return any(".language_model." in name for name in adapter_weights.read(adapter))


def check(adapter: Source, base: Source, skeleton: Any) -> Fit:
    """Raise BadInput unless the adapter fits the base model. `skeleton` is that model on the meta device.

    This runs before any weights are loaded. peft itself would only warn about unmatched weights, and then skip them.
    """
    if importlib.util.find_spec("peft") is None:
        raise BadInput("Adapters need peft.", install_hint("adapters"))
    import peft
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    def invalid(how: str) -> BadInput:
        return BadInput(f"{ADAPTER_CONFIG} of {adapter.name} is not valid: {how}", adapter.repair_hint(ADAPTER_CONFIG))

    if (kind := adapter.table(ADAPTER_CONFIG).get("peft_type")) not in list(peft.PeftType):
        raise invalid(f"peft {peft.__version__} does not know the peft_type {kind!r}.")
    try:
        config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    except Exception as error:
        raise invalid(summarize(error)) from error
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        cause = f"{adapter.name} is a kind of adapter ({config.peft_type.value}) that works on the prompt."
        raise BadInput(cause, "Only those that work on weights, such as LoRA, DoRA and IA3, can be used here.")
    if config.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):  # These add a head of their own.
        cause = (
            f"{adapter.name} was trained for the task {config.task_type}, as a reward model may be, and not to write."
        )
        raise BadInput(cause, "Give an adapter whose task_type is CAUSAL_LM.")

    def wrong_base(how: str) -> BadInput:
        declared = declared_base(adapter)
        fix = (
            f"It was trained on {declared}."
            if declared and declared != base.name
            else "Load the model it was trained on."
        )
        return BadInput(f"The adapter {adapter.name} does not fit {base.name}: {how}", fix)

    stored, notices = adapter_weights.read(adapter), list(_file_notices(adapter, base))
    if vocabulary := adapter_weights.trained_vocabulary(adapter, stored, base, skeleton):
        rows = skeleton.get_input_embeddings().weight.shape[0]
        notices.append(
            f"The embeddings are resized from {rows:,} to {vocabulary:,} tokens, as the adapter was trained."
        )
        embeddings.resize(skeleton, vocabulary)
    tied_layers = _outer_layers(skeleton) if embeddings.are_tied(skeleton) else None
    base_shapes = {name: list(weight.shape) for name, weight in skeleton.state_dict().items()}
    try:
        with torch.device("meta"):
            adapted = peft.get_peft_model(skeleton, config, low_cpu_mem_usage=True)
        state, optional = _would_save(adapted, embeddings_too=False), _would_save(adapted, embeddings_too=True)
        # peft renames and fuses the weights of an adapter that was trained on an older layout of the model.
        on_meta = {name: tensor.on_meta() for name, tensor in stored.items()}
        converted = convert_peft_adapter_state_dict_for_transformers(adapted, config, on_meta, "default")
    except TypeError as error:
        raise invalid(f"one of its values has the wrong type ({summarize(error, 200)}).") from error
    except (ValueError, IndexError, RuntimeError) as error:
        raise wrong_base(summarize(error, 200)) from error
    needed, saved = ({name: list(weight.shape) for name, weight in one.items()} for one in (state, converted))
    for name in sorted(needed.keys() | saved.keys()):
        # An adapter may also carry whole layers of the base, such as its embedding.
        base_name = peft_keys.name_in_base(name)
        wanted = needed.get(name, list(optional[name].shape) if name in optional else base_shapes.get(base_name))
        if wanted != saved.get(name):
            raise wrong_base(
                f"{base_name} is {saved.get(name, 'missing')} in it, and the model takes {wanted or 'none'}."
            )
    unties = tied_layers is not None and _outer_layers(skeleton) != tied_layers  # peft has wrapped one of them.
    return Fit(hot_swap.plain_scales(adapted, set(stored)), vocabulary, unties, tuple(notices))


def _would_save(adapted: Any, embeddings_too: bool) -> Any:
    """Return the weights that peft would save for the model's only adapter."""
    from peft.utils import save_and_load

    # peft's search for the weights of other adapters is quadratic in the number of layers, and would find none.
    with patch.object(save_and_load, "_filter_state_dict_for_adapter_name", lambda state, *_: state):
        return save_and_load.get_peft_model_state_dict(adapted, save_embedding_layers=embeddings_too)


def _outer_layers(model: Any) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _file_notices(adapter: Source, base: Source) -> Iterator[str]:
    if adapter.name == base.name:
        yield f"The adapter in {adapter.name} is applied to the full model beside it."
    else:
        yield from contents.notices(adapter)
        yield from wrappers.unwrap(adapter_weights.stored(adapter), adapter.name).notices(adapter.name)


def attach(model: Any, adapter: Source) -> Any:
    """Add the adapter to `model` in place, and return peft's wrapper around it."""
    from peft import PeftModel

    with adapter_weights.folder_for_peft(adapter) as folder:
        return PeftModel.from_pretrained(model, str(folder), torch_device="cpu")


def merge(model: Any, adapter: Source, fit: Fit) -> Any:
    """Return the model with the adapter's changes in its own weights."""
    head = model.get_output_embeddings()
    adapted = attach(model, adapter)
    if fit.unties:  # Otherwise a change to one layer would be merged into both.
        embeddings.untie(model, head)
    merged = adapted.merge_and_unload(safe_merge=True)
    if fit.unties and embeddings.are_tied(merged):  # The adapter has brought a tied pair of its own.
        embeddings.untie(merged, merged.get_output_embeddings())
    return merged
