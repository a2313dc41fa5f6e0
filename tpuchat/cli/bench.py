"""`tpuchat bench` measures prefill and decode speed against plain transformers."""

import asyncio
from typing import Any

import click
from msgspec.structs import asdict, replace

from tpuchat.bench.host import host_processor
from tpuchat.bench.timing import Result, compare_with_transformers
from tpuchat.cli import flags, output

_BAR_CELLS = 24


@click.command("bench")
@click.argument("model")
@click.option("--prompt-tokens", type=click.IntRange(2), default=256, show_default=True)
@click.option("--new-tokens", type=click.IntRange(4), default=64, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@output.json_flag
@flags.for_settings(*flags.ENGINE, *flags.SLICE)
def command(prompt_tokens: int, new_tokens: int, rounds: int, as_json: bool, **given: Any) -> None:
    """Time prefill and decode, beside plain transformers."""
    options = flags.to_settings(given).engine
    options = replace(options, compile="always") if options.compile == "auto" else options
    result = asyncio.run(compare_with_transformers(options, prompt_tokens, new_tokens, rounds, _show_progress))
    output.progress("")
    for notice in result.notices:
        output.note(notice)
    if as_json:
        output.print_json(asdict(result) | {"host": host_processor()})
    else:
        _print(result)


def _show_progress(activity: str, fraction: float) -> None:
    output.progress(f"{('█' * round(fraction * _BAR_CELLS)).ljust(_BAR_CELLS, '·')} {activity}")


def _token_time(result: Result) -> str:
    whole = f"{1000 / result.tpuchat.decode_tokens_per_s:.2f} ms"
    if (host_ms := result.host_ms_per_token) is None:
        return whole
    if result.device_ms_per_token is None:
        return f"{whole}, limited by the host, which works for {host_ms:.2f} ms of it"
    return f"{whole}, limited by the device; the host works for {host_ms:.2f} ms meanwhile"


def _print(result: Result) -> None:
    setup, fraction = result.setup, result.bandwidth_share
    order = "alternating rounds" if result.alternated else "rounds"
    output.print_table(
        [
            ("Model", f"{setup.model} in {setup.precision}, context {setup.context:,}"),
            ("Hardware", f"{setup.tp_size} × {setup.chip}; host: {host_processor()}"),
            ("Versions", ", ".join(f"{name} {version}" for name, version in setup.versions.items())),
            ("Method", f"{result.new_tokens} tokens after {result.prompt_tokens}; median of {result.rounds} {order}"),
            ("A token", _token_time(result)),
            ("Roofline", "not available" if fraction is None else f"decoding uses {fraction:.0%} of memory bandwidth"),
            ("Compiles", f"{result.compiles} in {result.compile_s} s, {result.compiles_cached} from the cache"),
        ]
    )
    output.report()
    rows = [("TOKENS PER SECOND", "TPUCHAT", "TRANSFORMERS", "RATIO")]
    for stage in ("prefill", "decode"):
        ours, theirs = (getattr(side, f"{stage}_tokens_per_s", None) for side in (result.tpuchat, result.transformers))
        rows.append((stage.title(), str(ours), str(theirs or "-"), f"{ours / theirs:.2f}×" if ours and theirs else "-"))
    output.print_table(rows)
