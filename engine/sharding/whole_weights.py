"""Splitting the large weights that no other rule covers, which every rank would otherwise hold in full."""

from collections import Counter

from tpuchat.engine.sharding import memory, valid_layouts
from tpuchat.engine.sharding.model_spec import ModelSpec
from tpuchat.protocol.records import Rule

# Each layer that is split by itself costs a collective at every token, so the smallest are left whole.
_SHARE_LEFT_WHOLE = 0.1
_SHARE_WORTH_A_REASON = 0.02
_STYLES = {"linear": "colwise_gather_output", "embedding": "embedding_rowwise"}


def rules_for(spec: ModelSpec, rules: dict[str, Rule]) -> dict[str, Rule]:
    """Split the largest layers that are whole until little is left, and say why any other large one stays whole."""
    styles = {pattern: rule.style for pattern, rule in rules.items()}
    shares, total = Counter[str](), sum(weight.bytes for weight in spec.weights)
    for weight in spec.weights:
        if memory.split_axis(weight, styles) is None:
            shares[weight.pattern.rpartition(".")[0]] += weight.bytes / total  # type: ignore[assignment]
    left_whole = sum(shares.values())
    added: dict[str, Rule] = {}
    for module, share in shares.most_common():
        if left_whole <= _SHARE_LEFT_WHOLE:
            break
        together = spec.tied if spec.tied and module in spec.tied else (module,)
        if not module or any(pattern in rules for pattern in together):
            continue
        if all(pattern in spec.splittable for pattern in together):
            reason = f"It is {share:.0%} of the weights, and the model's own plan leaves it whole on every rank"
            added |= {pattern: Rule(_STYLES[spec.kinds[pattern]], "auto", reason) for pattern in together}
            left_whole -= share
        elif share >= _SHARE_WORTH_A_REASON:
            why = f"It is {share:.0%} of the weights, and stays whole because {_obstacle(spec, module)}"
            added[module] = Rule(valid_layouts.WHOLE[0], "auto", why)
    return added


def _obstacle(spec: ModelSpec, module: str) -> str:
    if spec.kinds[module] == "experts":
        return "these experts cannot be split by their inner size"
    if spec.kinds[module] in _STYLES:
        return "the model does not use it as a plain layer"
    return "no parallel style fits this kind of layer"
