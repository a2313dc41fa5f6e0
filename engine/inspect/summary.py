"""Describes a model from its config and tensor headers, without loading its weights."""

import copy
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from huggingface_hub import ModelCard
from transformers.cache_utils import get_layer_types_and_kwargs

from tpuchat.catalog import tensors
from tpuchat.catalog.source import Source
from tpuchat.catalog.tensors import Tensor
from tpuchat.engine.inspect import adapter_summary
from tpuchat.engine.loading import adapters, hf_config, preflight, quantization, wrappers
from tpuchat.engine.sharding import memory, tp_plan
from tpuchat.engine.sharding.model_spec import ModelSpec, Weight, wildcard
from tpuchat.engine.sharding.planner import styles_of
from tpuchat.errors import BadInput
from tpuchat.protocol.description import Description, Module
from tpuchat.protocol.options import EngineOptions

DEFAULT_TP_SIZE = 4  # Shards are shown for this many chips unless --tp is given.


def describe(options: EngineOptions) -> tuple[Description, list[Tensor]]:
    """Return the model's description, and every tensor in its checkpoint."""
    assert options.model
    source, adapter = adapters.locate_with_base(options.model, options)
    config = hf_config.read_config(source, options.trust_remote_code)
    model = hf_config.skeleton(copy.deepcopy(config), source.name, torch.bfloat16, options.trust_remote_code)
    spec = ModelSpec.from_model(model, source.name, "", "bfloat16", widened=False)
    notices = list(_notices(source, adapter, config, options.trust_remote_code))
    if source.has_headers:
        stored = tensors.read_all(source)
    else:
        stored = [Tensor(name, list(weight.shape), "BF16", weight.nbytes) for name, weight in model.named_parameters()]
        notices.append("There are no safetensors headers to read, so the tensors are those that the config implies.")
    ranks = (DEFAULT_TP_SIZE if spec.default_rules else 1) if options.tp == "auto" else options.tp
    text_config, card = config.get_text_config(), source.text("README.md")
    description = Description(
        model=source.name,
        revision=source.commit,
        architecture=(config.architectures or [type(model).__name__])[0],
        parameters=spec.parameters,
        active_parameters=spec.active_parameters,
        layers=text_config.num_hidden_layers,
        layer_types=dict(Counter(get_layer_types_and_kwargs(text_config)[0])),
        heads=spec.heads[0].query if spec.heads else None,
        kv_heads=spec.heads[0].kv if spec.heads else None,
        max_positions=spec.max_positions,
        cache_bytes_per_token=memory.cache_bytes(spec, {}, ranks=1, tokens=1),
        tied_weights=spec.tied is not None,
        quantization=quantization.scheme_of(source, config),
        license=_license(card),
        vocabulary=spec.vocabulary,
        tokenizer=source.table("tokenizer_config.json").get("tokenizer_class"),
        bytes=sum(tensor.bytes for tensor in stored),
        tp_size=ranks,
        notices=notices,
        modules=_Tree(spec, styles_of(tp_plan.resolve(spec, ranks, options.tp_rules)), ranks).rows(stored),
        config=source.table("config.json") or config.to_diff_dict(),
        generation_config=source.table("generation_config.json"),
        chat_template=_chat_template(source),
        model_card=card,
        adapter=adapter_summary.describe(adapter) if adapter else None,
    )
    return description, stored


def _notices(source: Source, adapter: Source | None, config: Any, trusted: bool) -> Iterator[str]:
    """Yield what loading the model would report, and what would stop it."""
    notices, obstacle = preflight.survey(source, adapter, config, trusted, expands=True)
    if adapter:
        verb = "also holds" if adapter.name == source.name else "is"
        yield f"{adapter.name} {verb} an adapter, so its base is described too."
        try:
            with_vision_tower = adapters.needs_vision_tower(adapter)
            skeleton = hf_config.skeleton(copy.deepcopy(config), source.name, torch.float32, trusted, with_vision_tower)
            notices += adapters.check(adapter, source, skeleton).notices
        except BadInput as failure:
            obstacle = obstacle or failure.problem
    yield from notices
    if obstacle:
        yield f"It cannot be loaded. {obstacle}"


def _license(card: str) -> str | None:
    try:
        data = ModelCard(card, ignore_metadata_errors=True).data
    except Exception:  # A card's front matter is free-form YAML.
        return None
    name = data.get("license_name") or data.get("license")
    return (", ".join(map(str, name)) if isinstance(name, list) else str(name)) if name else None


def _chat_template(source: Source) -> str:
    declared: Any = source.text("chat_template.jinja") or source.table("tokenizer_config.json").get("chat_template")
    if isinstance(declared, list):  # The tokenizer has several named templates.
        return "\n\n".join(f"{{# {entry.get('name')} #}}\n{entry.get('template')}" for entry in declared)
    return str(declared or source.table("chat_template.json").get("chat_template", ""))


@dataclass
class _Node:
    """One part of a dotted tensor name, in the tree of modules."""

    children: dict[str, "_Node"] = field(default_factory=dict)
    # At a leaf, the tensors whose names differ only in their indices.
    repeated: list[Tensor] = field(default_factory=list)
    elements: int = 0


class _Tree:
    """Builds the rows of the module tree, merging the tensors that repeat across layers or experts."""

    def __init__(self, spec: ModelSpec, styles: dict[str, str], ranks: int) -> None:
        self._spec, self._styles, self._ranks = spec, styles, ranks
        self._weights = {weight.pattern: weight for weight in spec.weights}

    def rows(self, stored: list[Tensor]) -> list[Module]:
        folded: dict[tuple[str, tuple[int, ...], str], list[Tensor]] = {}
        for tensor in sorted(stored, key=lambda tensor: tensor.name):
            folded.setdefault((wildcard(tensor.name), tuple(tensor.shape), tensor.dtype), []).append(tensor)
        root = _Node()
        for (pattern, shape, dtype), repeated in folded.items():
            node = root
            *parents, leaf = pattern.split(".")
            # The leaf's key includes the shape and dtype, so that layers of different sizes keep separate rows.
            for part in (*parents, f"{leaf}\0{shape}{dtype}"):
                node = node.children.setdefault(part, _Node())
                node.elements += len(repeated) * repeated[0].elements
            node.repeated = repeated
        return list(self._walk(root, "", 0))

    def _walk(self, parent: _Node, prefix: str, depth: int) -> Iterator[Module]:
        """Yield the rows under `parent`, depth first. A chain of only children is merged into one row."""
        for label, node in parent.children.items():
            while len(node.children) == 1:
                [(part, node)] = node.children.items()
                label += f".{part}"
            label = label.partition("\0")[0]
            path = prefix + label
            if not node.repeated:
                yield Module(path, label, depth, _repeats(path, node), node.elements)
                yield from self._walk(node, f"{path}.", depth + 1)
                continue
            first = node.repeated[0]
            style, shard = self._sharding(path, first.shape)
            yield Module(
                path=path,
                label=label,
                depth=depth,
                repeats=len(node.repeated),
                elements=node.elements,
                shape=first.shape,
                dtype=first.dtype,
                style=style,
                shard_shape=shard,
                first=first.name,
            )

    def _sharding(self, pattern: str, shape: list[int]) -> tuple[str, list[int] | None]:
        """Return a stored tensor's parallel style, and its shard shape if that is known.

        A checkpoint may use other name prefixes than the model does, and may store each expert separately.
        """
        pattern = wrappers.bare_name(pattern)
        inner = pattern.removeprefix("language_model.").removeprefix("model.").removeprefix("language_model.")
        weight: Weight | None = self._weights.get(pattern) or next(
            (weight for name, weight in self._weights.items() if name.endswith(f".{inner}")), None
        )
        if weight is None:
            return self._styles.get(re.sub(r"(?<=\.experts)\..*", "", pattern), ""), None
        style = self._styles.get(memory.governing(weight.pattern, self._styles) or "", "")
        if list(weight.shape) != shape:
            return style, None
        return style, list(memory.shard_shape(self._spec, weight, self._styles, self._ranks, 0))


def _repeats(path: str, node: _Node) -> int:
    """Return how many modules a row stands for, such as the number of layers for `layers.*`."""
    parts, names, nodes = path.count(".") + 1, set(), [node]
    while nodes and "*" in path:
        names |= {tuple(tensor.name.split(".")[:parts]) for tensor in nodes[-1].repeated}
        nodes += nodes.pop().children.values()
    return len(names) or 1
