"""One side of a comparison: a model, or an adapter together with its base."""

import copy
from typing import Any

import torch

from tpuchat.catalog import contents, weight_files
from tpuchat.catalog.download import OnProgress, fetch_weights
from tpuchat.catalog.source import Source
from tpuchat.engine.inspect.diff import layout, lora
from tpuchat.engine.inspect.diff.weight import Weight
from tpuchat.engine.inspect.stored_tensors import list_tensors
from tpuchat.engine.loading import adapters, hf_config, peft_keys, quantization, wrappers
from tpuchat.errors import BadInput


class Side:
    """The constructor reads only names and shapes. No values are read until a weight's blocks are asked for."""

    def __init__(self, model: Source, adapter: Source | None, trust_remote_code: bool, on_download: OnProgress) -> None:
        self.model, self.adapter, self.trust_remote_code = model, adapter, trust_remote_code
        self.name = (adapter or model).name
        self.notices = list(filter(None, (source.cached_notice for source in self.sources)))
        if not (adapter and adapter.name == model.name):
            self.notices += contents.notices(model)
        if adapter:
            lora.require_supported(adapter)
        self.config, skeleton = self._build_skeleton()
        if self.config and (scheme := quantization.scheme_of(model, self.config)):
            cause = f"{model.name} is quantized ({scheme}), so its files do not hold its weights as plain numbers."
            raise BadInput(cause, "Compare checkpoints from before quantizing, or use `tpuchat score --against`.")
        weight_files.require_latest(model)
        for source in self.sources:
            if not source.has_headers:  # Only a safetensors file can be listed before it is downloaded.
                fetch_weights(source, on_download)

        self.base_weights = _stored_weights(model, wrappers.module_names(skeleton) if skeleton else set())
        # These three hold the names that the weights have in the files, which may not be the model's own.
        self.vocabulary_weights: set[str] = set()  # Those with a row for each token.
        self.ties: dict[str, str] = {}  # For a weight that is tied and not stored, the one that stands for it.
        self.adapted: dict[str, Weight] = {}  # The weights that the adapter changes.
        if skeleton:
            self._learn_from(skeleton)

    @property
    def sources(self) -> list[Source]:
        return [self.model, self.adapter] if self.adapter else [self.model]

    @property
    def architecture(self) -> str:
        table = self.model.table("config.json")
        listed = table.get("architectures")
        return str(listed[0] if isinstance(listed, list) and listed else table.get("model_type", "unnamed"))

    def weights(self) -> dict[str, Weight]:
        """Return every weight with the adapter merged in, and tied weights under both of their names."""
        return self.unmerged_weights() | self.adapted

    def unmerged_weights(self) -> dict[str, Weight]:
        return self.base_weights | {name: self.base_weights[stored] for name, stored in self.ties.items()}

    def is_implied(self, name: str) -> bool:
        """Whether a weight is only another name for one that is stored."""
        return name in self.ties and name not in self.adapted

    def _build_skeleton(self) -> tuple[Any, Any]:
        """Return the config and the model on the meta device. Full checkpoints can be compared without either."""
        config, trusted = None, self.trust_remote_code
        try:
            config = hf_config.read_config(self.model, trusted)
            with_vision_tower = bool(self.adapter and adapters.needs_vision_tower(self.adapter))
            unbuilt = copy.deepcopy(config)
            return config, hf_config.skeleton(unbuilt, self.model.name, torch.float32, trusted, with_vision_tower)
        except BadInput as failure:
            if self.adapter or (config is None and self.model.table("config.json").get("quantization_config")):
                raise
            self.notices.append(f"{failure.problem.cause} Its tensors are compared as they are stored.")
            return config, None

    def _learn_from(self, skeleton: Any) -> None:
        """Find the tied weights and the embeddings, and then merge the adapter, which changes the skeleton."""
        own = skeleton.state_dict(keep_vars=True)
        parts = layout.stored_parts(skeleton, self.base_weights)
        stored_as = {id(own[name]): keys[0] for name, keys in parts.items()}
        self.ties = {name: stored_as[id(own[name])] for name in own if name not in parts and id(own[name]) in stored_as}
        parts |= {name: [name] for name in self.ties}
        layers = filter(None, (skeleton.get_input_embeddings(), skeleton.get_output_embeddings()))
        by_token = {id(parameter) for layer in layers for parameter in layer.parameters()}
        self.vocabulary_weights = {keys[0] for name, keys in parts.items() if id(own[name]) in by_token}
        if not self.adapter:
            return
        stored = self.unmerged_weights()
        base = {name: layout.joined([stored[key] for key in parts[name]], tuple(own[name].shape)) for name in parts}
        self.notices += adapters.check(self.adapter, self.model, skeleton).notices
        for name, weight in lora.merged_weights(self.adapter, skeleton, base).items():
            as_stored = {key: stored[key] for key in parts[name]} if name in parts else {name: weight}
            self.adapted |= layout.split(weight, as_stored)


def _stored_weights(model: Source, module_names: set[str]) -> dict[str, Weight]:
    """Return a model's weights without the names that training wrappers have added."""
    stored = wrappers.unwrap(list_tensors(model), model.name, module_names).state
    if peft_keys.is_raw(stored) and model.has(weight_files.ADAPTER_CONFIG):
        stored = peft_keys.of_base(stored)
    return {name: Weight.of(tensor) for name, tensor in stored.items()}
