"""Looking inside the loaded model: the activations of a prompt, and what a token attends to."""

from tpuchat.errors import BadInput
from tpuchat.protocol.queries import (
    Activations,
    Attention,
    Document,
    Encode,
    Encoded,
    MeasureActivations,
    MeasureAttention,
)
from tpuchat.protocol.records import Turn
from tpuchat.session.session import Session


async def encode_prompt(session: Session, turns: list[Turn]) -> Encoded:
    """Return the tokens that the model would be given to answer `turns`."""
    if not any(turn.content.strip() for turn in turns if turn.role != "system"):
        raise BadInput("There is no prompt.", "Give some text for the model to read.")
    settings = session.settings
    prompts = [Document(turns, "the prompt")]
    query = Encode(prompts, settings.templating, settings.read_template(), settings.preferences.raw, as_prompts=True)
    (encoded,) = await session.client.ask(query, list[Encoded])
    return encoded


def as_first_message(session: Session, text: str) -> list[Turn]:
    """Return the turns of a new chat that begins with `text`."""
    system = session.settings.preferences.system
    return [*([Turn("system", system)] if system else []), Turn("user", text)]


async def activations(session: Session, ids: list[int]) -> Activations:
    return await session.client.ask(MeasureActivations(ids), Activations)


async def attention(session: Session, ids: list[int], layer: int | None, head: int | None) -> Attention:
    """Return what the last of `ids` attends to. A layer or head of None gives the mean of them all."""
    return await session.client.ask(MeasureAttention(ids, layer, head), Attention)
