"""How many chips a model takes, under which rules, and whether it fits."""

from bisect import bisect_right
from contextlib import suppress

from msgspec.structs import replace

from tpuchat import text
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.sharding import memory, tp_plan
from tpuchat.engine.sharding.cuts import cuts_for
from tpuchat.engine.sharding.model_spec import ModelSpec
from tpuchat.engine.sharding.snippet import loading_snippet
from tpuchat.errors import BadInput
from tpuchat.protocol.options import MAX_CONTEXT, EngineOptions
from tpuchat.protocol.records import Hardware, Plan, Rule

_BASE_CONTEXT = 4096  # With no --context, the chips are chosen for this many tokens, and the context then grows.
_LONGEST_DEFAULT_CONTEXT = 32768
_DEFAULT_MEMORY_SHARE = 0.9  # The plan is a prediction, so a context that nobody asked for leaves a margin.
_LEAST_USEFUL_CONTEXT = 256
_SLICE_SIZES = (2, 4, 8, 16, 32, 64)  # Those that `tpuchat plan --chip` offers too.


def make_plan(spec: ModelSpec, hardware: Hardware, options: EngineOptions) -> Plan:
    context = _context(spec, options.context)
    sizes = hardware.tp_sizes if spec.default_rules else [size for size in hardware.tp_sizes if size == 1]
    if not sizes or (options.tp != "auto" and options.tp not in sizes):
        raise _invalid_size(spec, hardware, options, sizes)
    overrides = tp_plan.normalize(spec, options.tp_rules)
    plans = {}
    for size in sizes:
        with suppress(tp_plan.WrongOutput):
            plans[size] = _plan_for(spec, hardware, size, context, options)
    fitting = [size for size, plan in plans.items() if plan.fits]
    if options.tp != "auto":
        size, reason = options.tp, "as you chose"
    elif backend_for(hardware).ranks_share_memory:
        size, reason = sizes[0], "since ranks on a CPU share its cores and memory"
    elif fitting:
        size, reason = fitting[0], f"the fewest on which the model and {context:,} tokens fit"
    else:
        size, reason = max(plans, default=sizes[0]), "the most there are"
    plan = plans.get(size) or _plan_for(spec, hardware, size, context, options)
    if options.context is None:
        plan = _with_longest_default_context(spec, hardware, plan, options)
    advice = "" if plan.fits else _advice(spec, hardware, options, plan, fitting)
    snippet = loading_snippet(spec, plan, overrides_of(plan))
    plan = replace(plan, overrides=overrides, cuts=cuts_for(spec, styles_of(plan.rules), plan.tp_size))
    return replace(plan, reason=reason, valid_tp_sizes=list(plans), advice=advice, snippet=snippet)


def trial_plan(spec: ModelSpec, hardware: Hardware, options: EngineOptions, ranks: int) -> Plan:
    """Plan for this many ranks, with the same rules and verdict as `make_plan`, and without its slower details."""
    return _plan_for(spec, hardware, ranks, _context(spec, options.context), options)


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        need = f"it needs {text.size(plan.needed_bytes)} on each, of {text.size(plan.memory_bytes)}"
        raise BadInput(f"{plan.model} does not fit on {plan.tp_size} × {plan.hardware}: {need}.", plan.advice)


def styles_of(plan_rules: dict[str, Rule]) -> dict[str, str]:
    return {pattern: rule.style for pattern, rule in plan_rules.items()}


def overrides_of(plan: Plan) -> dict[str, str] | None:
    """The rules that DistributedConfig needs on top of the default. With none it is None, as {} turns sharding off."""
    return {pattern: rule.style for pattern, rule in plan.rules.items() if rule.source != "default"} or None


def _context(spec: ModelSpec, wanted: int | None) -> int:
    limit = spec.max_positions
    if wanted is None:
        return min(_BASE_CONTEXT, _longest_default_context(spec))
    if limit and wanted > limit:
        raise BadInput(
            f"{spec.name} has {limit:,} positions, so the context cannot be {wanted:,}.", f"Give {limit} or less."
        )
    return wanted


def _longest_default_context(spec: ModelSpec) -> int:
    return min(filter(None, (_LONGEST_DEFAULT_CONTEXT, spec.max_positions, spec.rope_switch_length)))


def _with_longest_default_context(spec: ModelSpec, hardware: Hardware, plan: Plan, options: EngineOptions) -> Plan:
    """Give the plan the longest default context that fits its chips. If memory is the limit, round it to 1,024s."""
    with_margin = replace(hardware, memory_bytes=int(hardware.memory_bytes * _DEFAULT_MEMORY_SHARE))
    fitting = _plan_for(spec, with_margin, plan.tp_size, plan.context, options).max_context
    longest = _longest_default_context(spec)
    context = longest if longest <= fitting else fitting - fitting % 1024
    return _plan_for(spec, hardware, plan.tp_size, max(context, plan.context), options)


def _plan_for(spec: ModelSpec, hardware: Hardware, ranks: int, context: int, options: EngineOptions) -> Plan:
    backend, effective = backend_for(hardware), tp_plan.resolve(spec, ranks, options.tp_rules)
    chosen = styles_of(effective)
    weights = [memory.weight_bytes(spec, spec.weights, chosen, ranks, rank) for rank in range(ranks)]
    cache_copies = backend.cache_copies(options)
    needed_for = memory.needed_bytes(spec, chosen, ranks, cache_copies)
    usable = int(hardware.memory_bytes * (1 - backend.memory_margin))
    available = usable // (ranks // hardware.hosts if backend.ranks_share_memory else 1)

    # The contexts start at 1, so the number of them that fit is also the longest that does.
    max_context = bisect_right(range(1, (spec.max_positions or MAX_CONTEXT) + 1), available, key=needed_for)
    return Plan(
        model=spec.name,
        hardware=hardware.name,
        dtype=spec.dtype,
        quantize=spec.quantize,
        context=context,
        tp_size=ranks,
        reason="",
        valid_tp_sizes=[],
        fits=context <= max_context,
        max_context=max_context,
        memory_bytes=available,
        needed_bytes=needed_for(context),
        weight_bytes_per_rank=weights,
        cache_bytes_per_rank=[memory.cache_bytes(spec, chosen, ranks, context) + memory.state_bytes(spec)] * ranks,
        cache_copies=cache_copies,
        rules={pattern: _measured(spec, pattern, rule, chosen, ranks) for pattern, rule in effective.items()},
    )


def _measured(spec: ModelSpec, pattern: str, rule: Rule, chosen: dict[str, str], ranks: int) -> Rule:
    weights = [weight for weight in spec.weights if memory.governing(weight.pattern, chosen) == pattern]
    shape = memory.shard_shape(spec, weights[0], chosen, ranks, 0) if weights else ()
    return replace(rule, shard_shape=list(shape), bytes_per_rank=memory.weight_bytes(spec, weights, chosen, ranks, 0))


def _invalid_size(spec: ModelSpec, hardware: Hardware, options: EngineOptions, sizes: list[int]) -> BadInput:
    if not spec.default_rules:
        return BadInput(f"{spec.name} has no tp_plan in transformers, so it runs on one chip only.", "Give --tp 1.")
    there = f"{text.plural(hardware.hosts, 'host')} with {hardware.count} × {hardware.name}"
    return BadInput(f"A tp of {options.tp} is not possible on {there}.", f"Give one of {', '.join(map(str, sizes))}.")


def _advice(spec: ModelSpec, hardware: Hardware, options: EngineOptions, plan: Plan, fitting: list[int]) -> str:
    """What would make a plan fit. Each suggestion has been tried."""
    backend = backend_for(hardware)

    def fits(spec: ModelSpec, ranks: int) -> bool:
        with suppress(tp_plan.WrongOutput):
            styles = styles_of(tp_plan.resolve(spec, ranks, options.tp_rules))
            return memory.needed_bytes(spec, styles, ranks, plan.cache_copies)(plan.context) <= plan.memory_bytes
        return False

    fixes = [f"--tp {fitting[0]}"] if fitting else []
    if plan.max_context >= _LEAST_USEFUL_CONTEXT:
        fixes.append(f"--context {plan.max_context}")
    if plan.dtype == "float32" and fits(spec.in_bfloat16(), plan.tp_size):
        fixes.append("--dtype bfloat16")
    if fixes:
        return f"It would fit with {', or '.join(fixes)}."
    total = text.size(sum(weight.bytes for weight in spec.weights))
    if backend.ranks_share_memory:
        return f"Its weights alone take {total}. Choose a smaller model, or a host with more memory."
    if not spec.default_rules:
        needs = "It has no tp_plan, so it needs a chip with more memory"
    elif ranks := next((ranks for ranks in _SLICE_SIZES if ranks > plan.tp_size and fits(spec, ranks)), None):
        needs = f"It would fit on a slice of {ranks} such chips"
    else:
        needs = f"It needs more than {max(_SLICE_SIZES)} such chips"
    return f"{needs}. `tpuchat plan --chip NAME` shows what other hardware would do."
