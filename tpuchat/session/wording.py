"""Describes models, hardware, compiles, NaNs and watermark results in words, for both the app and the CLI."""

from tpuchat import text
from tpuchat.protocol.description import AdapterDescription, Description, LocalModel
from tpuchat.protocol.queries import Activations, Detection
from tpuchat.protocol.records import Compile, Hardware, Reply


def describe_model(model: Description) -> list[tuple[str, object]]:
    """Return a model's summary as pairs of label and value."""
    parameters = f"{text.count(model.parameters)} ({model.parameters:,})"
    if model.active_parameters < model.parameters:
        parameters += f", {text.count(model.active_parameters)} active"
    kinds = ", ".join(f"{count} {kind}" for kind, count in model.layer_types.items())
    return [
        ("Model", model.model),
        ("Architecture", model.architecture),
        ("Parameters", parameters),
        ("On disk", text.size(model.bytes)),
        ("Layers", f"{model.layers}: {kinds}"),
        ("Heads", f"{model.heads}, with {text.plural(model.kv_heads, 'KV head')}" if model.kv_heads else "none"),
        ("Context", f"{model.max_positions:,} tokens" if model.max_positions else "not stated"),
        ("Cache", f"{text.size(model.cache_bytes_per_token)} per token, in bfloat16"),
        ("Vocabulary", f"{model.vocabulary:,}" + (f" ({model.tokenizer})" if model.tokenizer else "")),
        ("Chat template", "yes" if model.chat_template else "none found"),
        ("Tied weights", "yes" if model.tied_weights else "no"),
        ("Quantization", model.quantization or "none"),
        ("Licence", model.license or "not stated"),
    ]


def describe_adapter(adapter: AdapterDescription, base_parameters: int) -> list[tuple[str, object]]:
    """Return an adapter's summary as pairs of label and value. What its kind does not have is left out."""
    config = adapter.config

    def with_exceptions(default: float | None, pattern: object) -> str:
        exceptions = [f"{value} for {name}" for name, value in pattern.items()] if isinstance(pattern, dict) else []
        return "" if default is None else "; ".join([f"{default:g}", *exceptions])

    variants = [name for name, key in (("DoRA", "use_dora"), ("rsLoRA", "use_rslora")) if config.get(key)]
    share = adapter.parameters / max(base_parameters, 1)
    rows: list[tuple[str, object]] = [
        ("Adapter", adapter.name),
        ("Kind", ", ".join(variants) or {"LORA": "LoRA"}.get(adapter.kind, adapter.kind)),
        ("Rank", with_exceptions(adapter.rank, config.get("rank_pattern"))),
        ("Alpha", with_exceptions(adapter.alpha, config.get("alpha_pattern"))),
        ("Targets", ", ".join(adapter.targets)),
        ("Tensors", f"{len(adapter.tensors):,}, with {text.count(adapter.parameters)} values: {share:.2%} of the base"),
    ]
    return [(label, value) for label, value in rows if value]


def adapter_tensors(adapter: AdapterDescription) -> list[tuple[str, str, str, str]]:
    """Return the name, shape, dtype and count of each of an adapter's tensors, with all layers in one row."""
    return [(row.label, text.shape(row.shape or []), row.dtype, f"×{row.repeats}") for row in adapter.modules]


def describe_non_finite(activations: Activations) -> str:
    if not (found := activations.first_non_finite):
        return "Every layer's output and the logits are finite for this prompt."
    start = f"The first module that gives {'a NaN' if found.kind == 'NaN' else 'an infinity'} is {found.module}."
    if found.weight:
        return f"{start} Its weight {found.weight} holds NaN or infinity, so load another checkpoint."
    return f"{start} Its weights are finite, so a value has probably overflowed. Try the dtype bfloat16 or float32."


def describe_fit(model: LocalModel) -> str:
    """Say whether a local model is fully downloaded, and on how many chips it fits."""
    if model.fits:
        fit = f"fits on {text.plural(model.tp_size or 1, 'chip')}"
    elif model.fits is None:
        fit = model.problem
    else:
        fit = "does not fit"
    return ", ".join(filter(None, ("" if model.complete else "not downloaded", fit)))


def describe_hardware(hardware: Hardware) -> str:
    """Name all of the chips, used or not, with their number and topology."""
    name = "CPU" if hardware.device == "cpu" else f"{hardware.count * hardware.hosts} × {hardware.name}"
    if hardware.hosts > 1:
        return f"{name} on {hardware.hosts} hosts"
    return f"{name} ({hardware.topology})" if hardware.topology and hardware.count > 1 else name


def describe_chips_in_use(hardware: Hardware, ranks: int) -> str:
    """Name what a model runs on, to follow the word "on", as in "4 chips" or "the CPU"."""
    if hardware.device == "cpu":
        return "the CPU" if ranks == 1 else f"{ranks} CPU ranks"
    return text.plural(ranks, "GPU" if hardware.device == "cuda" else "chip")


def describe_detection(found: Detection) -> str:
    name, measure = ("Green-list", "green share") if found.method == "green" else ("SynthID", "mean g-value")
    figures = f"{measure} {found.score:.2f} against {found.chance:.2f} by chance, z = {found.z:.1f}"
    return f"{name} watermark {'found' if found.marked else 'not found'}: {figures}, over {found.scored_tokens} tokens."


def describe_compile(compile: Compile) -> str:
    if compile.programs:
        source = f"{text.plural(compile.programs, 'XLA program')}, {compile.programs_cached} from the cache"
    else:
        source = "cache hit" if compile.cached else "cache miss"
    what = f"{compile.kind} {compile.shape} in {compile.seconds:.1f} s ({source})"
    where = f" on rank {compile.rank}" if compile.rank else ""
    return f"Unexpected compile{where}: {what}. {compile.reason}" if compile.unexpected else f"Compiled {what}{where}"


def advice_on_ending(reply: Reply) -> list[str]:
    """Return what a command should say about a reply that was cut short."""
    if reply.finish_reason == "context":
        return ["The reply filled the context. --context N gives it more room."]
    if reply.finish_reason == "length" and reply.reasoning and not reply.text:
        return ["The reply ran out of tokens while it was still reasoning. Raise --max-new-tokens, or see --json."]
    return []
