"""`tpuchat plan` shows how a model would be sharded, and whether it would fit."""

from typing import Any

import click
from msgspec.structs import replace

from tpuchat import chips, text
from tpuchat.cli import flags, output
from tpuchat.engine.backends.autoload import load_backend_only_for
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Plan


@click.command("plan")
@click.argument("model")
@click.option("--chip", type=click.Choice(list(chips.GENERATIONS)), help="Plan for a TPU that this host does not have")
@click.option("--snippet", is_flag=True, help="Print only the Python that loads the model this way")
@output.json_flag
@flags.for_settings(*flags.ENGINE, "hosts")
def command(chip: str | None, snippet: bool, as_json: bool, **options: Any) -> None:
    """Show sharding and memory for each chip. Needs no weights and no chip."""
    plan = make_plan(flags.to_settings(options).engine, chip)
    if as_json:
        output.print_json(plan)
    elif snippet:
        output.result(plan.snippet, end="")
    else:
        _print(plan)


def make_plan(options: EngineOptions, chip: str | None) -> Plan:
    """Plan for this host's hardware, or for the TPU generation `chip` if one is given."""
    load_backend_only_for("cpu" if chip else options.device)
    with output.library_noise_logged():
        from tpuchat.engine.backends import detect
        from tpuchat.engine.loading import load_plan, preflight

        hardware = detect.hypothetical(chips.GENERATIONS[chip]) if chip else detect.find_hardware(options)[1]
        prepared = load_plan.prepare(options, hardware)
        notices, obstacle = preflight.survey(
            prepared.source, prepared.adapter, prepared.config, options.trust_remote_code, prepared.expands
        )
        plan = replace(prepared.plan, obstacle=prepared.plan.obstacle or obstacle)
    for notice in (*notices, *prepared.adapter_notices()):
        output.note(notice)
    return plan


def _print(plan: Plan) -> None:
    verdict = (
        f"{'yes' if plan.fits else 'no'}: {text.size(plan.needed_bytes)} of {text.size(plan.memory_bytes)} per rank"
    )
    cache = f"{text.size(max(plan.cache_bytes_per_rank))} per rank, for a context of {plan.context:,}"
    if plan.cache_copies > 1:
        cache += f"; off the fast path, memory holds {plan.cache_copies} copies"
    stored = f", {text.size(plan.quantized_bytes)} as stored" if plan.quantized_bytes else ""
    output.print_table(
        [
            ("Model", f"{plan.model} in {plan.dtype}" + (f" with {plan.quantize} weights" if plan.quantize else "")),
            ("Ranks", f"{plan.tp_size} × {plan.hardware} ({plan.reason})"),
            ("Valid tp sizes", ", ".join(map(str, plan.valid_tp_sizes))),
            ("Weights", f"{text.size(max(plan.weight_bytes_per_rank))} per rank"),
            *([("Quantized", f"{plan.quantization}{stored}")] if plan.quantization else []),
            ("Cache", cache),
            ("Fits", f"{verdict}. {plan.advice}" if plan.advice else verdict),
            ("Largest context", f"{plan.max_context:,}" if plan.max_context else "none"),
        ]
    )
    if plan.obstacle:
        output.report(f"\nIt cannot run here. {plan.obstacle}")
    if plan.rules:
        _print_rules(plan)


def _print_rules(plan: Plan) -> None:
    """Each repair is numbered with the footnote that gives its reason."""
    reasons = dict.fromkeys(rule.reason for rule in plan.rules.values() if rule.source == "auto")
    marks = {reason: f"repair {number}" for number, reason in enumerate(reasons, 1)}
    rows = [
        (
            pattern,
            rule.style,
            marks.get(rule.reason, "override" if rule.source == "user" else "default"),
            text.shape(rule.shard_shape),
            text.size(rule.bytes_per_rank),
        )
        for pattern, rule in plan.rules.items()
    ]
    output.report()
    output.print_table([("PATTERN", "STYLE", "SOURCE", "SHARD", "PER RANK"), *rows])
    for reason, mark in marks.items():
        output.report(f"\n{mark}: {reason}.")
