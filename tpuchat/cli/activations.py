"""`tpuchat activations` shows how large each layer's output is for a prompt, and where a NaN first arises."""

from typing import Any

import click
from msgspec.structs import asdict

from tpuchat import plot
from tpuchat.cli import one_prompt, output
from tpuchat.protocol.queries import Activations
from tpuchat.session import internals
from tpuchat.session.wording import describe_non_finite
from tpuchat.text import quoted_token

_PLOT_HEIGHT = 9


@click.command("activations")
@one_prompt.prompt_and_model
def command(prompt: str | None, keep: bool, as_json: bool, **options: Any) -> int:
    """Plot each layer's output, and find the first NaN. Exits with 1 if there is one."""
    encoded, found, notices = one_prompt.measure_prompt(prompt, options, keep, internals.activations)
    if as_json:
        output.print_json(asdict(found) | {"token_ids": encoded.ids, "tokens": encoded.texts, "notices": notices})
    else:
        _print(found, encoded.texts)
    return 1 if found.first_non_finite else 0


def _print(found: Activations, texts: list[str]) -> None:
    layers = found.layers
    norms, largest = [layer.norm for layer in layers], [layer.max for layer in layers]
    for title, values in (("Mean norm of a token's hidden state", norms), ("Largest absolute value", largest)):
        if any(value is not None for value in values):
            numbers = [layer.layer for layer in layers]
            output.print_plot(f"{title}, by layer", numbers, values, _PLOT_HEIGHT, missing="not finite")
            output.report()
    peaks = [(layer.max, layer.layer, layer.max_at) for layer in layers if layer.max and layer.max_at is not None]
    if peaks:
        value, layer, position = max(peaks)
        token = f"token {position}, {quoted_token(texts[position])}"
        output.report(f"The largest value is {plot.number(value)}, in layer {layer} at {token}.")
    if not layers:
        output.report("This model has no list of layers to plot.")
    if None in norms:
        output.report(f"The output is not finite from layer {norms.index(None)} on.")
    output.paragraph(describe_non_finite(found))
