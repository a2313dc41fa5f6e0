"""`tpuchat attention` shows what one token of a prompt attends to."""

from typing import Any

import click

from tpuchat.cli import arguments, one_prompt, output
from tpuchat.errors import BadInput
from tpuchat.protocol.queries import Attention
from tpuchat.session import internals
from tpuchat.session.session import Session
from tpuchat.text import quoted_token

_LISTED = 15
_BAR_CELLS = 30


@click.command("attention")
@click.option("--token", type=int, default=-1, metavar="N", help="The token's position, from 0 (default: -1, the last)")
@click.option("--layer", type=arguments.index, metavar="N", help="One layer (default: the mean of all)")
@click.option("--head", type=arguments.index, metavar="N", help="One head (default: the mean of all)")
@one_prompt.prompt_and_model
def command(
    prompt: str | None, token: int, layer: int | None, head: int | None, keep: bool, as_json: bool, **options: Any
) -> None:
    """Show what one token of a prompt attends to."""

    async def measure(session: Session, ids: list[int]) -> Attention:
        if not -len(ids) <= token < len(ids):
            raise BadInput(f"The prompt has no token {token}.", f"Give a position from 0 to {len(ids) - 1}.")
        return await internals.attention(session, ids[: token % len(ids) + 1], layer, head)

    encoded, found, notices = one_prompt.measure_prompt(prompt, options, keep, measure)
    weights, position = found.weights, len(found.weights) - 1
    if as_json:
        fields = {"token": position, "layer": layer, "head": head, "layers": found.layers, "heads": found.heads}
        seen = {"token_ids": encoded.ids[: position + 1], "tokens": encoded.texts[: position + 1], "weights": weights}
        output.print_json(fields | seen | {"notices": notices})
        return
    layers = f"the mean of {len(found.layers)} layers" if layer is None else f"layer {layer}"
    heads = f"the mean of {found.heads} heads" if head is None else f"head {head}"
    subject = f"token {position}, {quoted_token(encoded.texts[position])},"
    output.paragraph(f"What {subject} attends to most, in the order of the text ({layers}, {heads}):")
    highest = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)[:_LISTED]
    rows = [
        (at, quoted_token(encoded.texts[at]), f"{weights[at]:.1%}", "█" * round(_BAR_CELLS * weights[at]))
        for at in sorted(highest)
    ]
    output.print_table([("POSITION", "TOKEN", "WEIGHT", ""), *rows])
