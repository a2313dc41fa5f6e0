"""python -m benchmarks.tpu_cost: an estimate of a token's time on v5e and v6e, beside the roofline.

It also estimates the recipe of transformers' TPU guide, which is generate() with a static cache.
"""

import tempfile
from pathlib import Path

import click
from msgspec.structs import replace

from benchmarks.tpu_cost import programs, schedule
from benchmarks.tpu_cost.op_cost import CHIPS
from benchmarks.tpu_cost.programs import Request
from tests import tpu_sim

_POSITIVE = click.IntRange(1)


@click.command(help="Estimate the time of a decode step on a TPU. MODEL is a folder with a config.json, or a Hub id.")
@click.argument("model")
@click.option("--context", type=click.IntRange(16), default=4096, show_default=True, help="Tokens that the cache holds")
@click.option("--in-use", "in_use", type=_POSITIVE, multiple=True, help="Tokens in the cache; repeats (default: 1024)")
@click.option("--chip", "chips", type=click.Choice(list(CHIPS)), multiple=True, help="Repeats (default: both)")
@click.option("--guide/--no-guide", default=True, help="Also estimate generate() with a static cache (default: yes)")
@click.option("--top", type=click.IntRange(0), default=0, help="List this many of the slowest operations")
@click.option(
    "--from-layers",
    type=(_POSITIVE, _POSITIVE),
    help="For a model too large for one chip: compile it at these two depths, and extend the line to its own",
)
def main(
    model: str,
    context: int,
    in_use: tuple[int, ...],
    chips: tuple[str, ...],
    guide: bool,
    top: int,
    from_layers: tuple[int, int] | None,
) -> None:
    in_use = in_use or (min(1024, context),)
    if max(in_use) > context:
        raise click.BadParameter(f"It cannot be more than the context of {context}.", param_hint="--in-use")
    from benchmarks.tpu_cost import models
    from tpuchat.engine.backends.tpu.backend import TpuBackend

    if Path(model).is_dir():
        model = str(Path(model).resolve())
    elif model.startswith((".", "/")):
        raise click.BadParameter(f"There is no folder {model}.", param_hint="MODEL")
    try:
        whole = models.on_meta_device(model)
    except (OSError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="MODEL") from error
    depth = whole.config.get_text_config().num_hidden_layers
    if from_layers and not from_layers[0] < from_layers[1] <= depth:
        raise click.BadParameter(f"Give two rising numbers, up to {depth}.", param_hint="--from-layers")

    # Each program, with the numbers of tokens in use for which it would run.
    served: dict[Request, list[int]] = {}
    for tokens in in_use:
        span = min(span for span in TpuBackend().spans(context) if span >= tokens)
        served.setdefault(Request(model, context, span), []).append(tokens)
    if guide:
        served[Request(model, context, context, path="guide")] = list(in_use)

    click.echo("All times are estimates from libtpu's schedule. No chip ran these programs.")
    with tempfile.TemporaryDirectory() as folder:
        simulator = tpu_sim.Simulator(tpu_sim.build(Path(folder)), Path(folder))
        for request, token_counts in served.items():
            files = programs.capture(simulator, [replace(request, layers=layers) for layers in from_layers or [None]])
            for chip in chips or CHIPS:
                who = "generate() with a static cache" if request.path == "guide" else "tpuchat"
                click.echo(f"\n{who} on {chip}, context {context:,}")
                try:
                    compiled = [programs.compile_for_chip(simulator, file, chip) for file in files]
                except programs.Refused as refusal:
                    click.echo(f"  libtpu refuses it: {str(refusal).splitlines()[0].partition(' HLO module')[0]}")
                    continue
                estimate = schedule.estimate(compiled[0].hlo, CHIPS[chip])
                if from_layers:
                    share = (depth - from_layers[0]) / (from_layers[1] - from_layers[0])
                    estimate = estimate.extended(schedule.estimate(compiled[1].hlo, CHIPS[chip]), share)
                    click.echo(
                        f"  As if it fitted: extended to {depth} layers from {from_layers[0]} and {from_layers[1]}"
                    )
                else:
                    memory, in_place = compiled[0].peak_bytes / 1e9, compiled[0].aliased_bytes / 1e9
                    click.echo(f"  {memory:.2f} GB of memory, of which {in_place:.2f} is updated in place")
                report(estimate, chip, {tokens: models.roofline_bytes(whole, tokens) for tokens in token_counts}, top)


def report(estimate: schedule.Estimate, chip: str, roofline_bytes: dict[int, int], top: int) -> None:
    """Print an estimate beside the roofline for each number of tokens in use."""
    for tokens, least_bytes in roofline_bytes.items():
        least_s = least_bytes / CHIPS[chip].bytes_per_second
        click.echo(
            f"  {tokens:,} tokens in use: an estimated {estimate.seconds * 1e3:.2f} ms a token, "
            f"{estimate.seconds / least_s:.2f}x the roofline of {least_s * 1e3:.2f} ms, "
            f"with {estimate.hbm_bytes / least_bytes:.2f}x its HBM bytes"
        )
    for label, seconds in sorted(estimate.seconds_by_operation.items(), key=lambda item: -item[1])[:top]:
        click.echo(f"  {seconds * 1e3:8.3f} ms  {label}")
    if estimate.unmodelled:
        click.echo(f"  Counted only for their HBM traffic: {dict(estimate.unmodelled)}")


if __name__ == "__main__":
    main()
