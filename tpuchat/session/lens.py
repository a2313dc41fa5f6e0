"""Runs the logit lens for one token of a reply."""

from tpuchat.protocol.queries import LayerGuess, Lens
from tpuchat.session.session import Session
from tpuchat.store.history import Message


async def layers_at(session: Session, message: Message, index: int) -> list[LayerGuess]:
    """Return what each layer predicts in place of the reply's token at `index`."""
    reply = session.tree.reply_from_current_model(message, same_adapter=True)
    # Every token's query is padded to the length of the last one's, so that moving the cursor never compiles.
    longest = len(reply.prompt_token_ids) + len(reply.token_ids) - 1
    query = Lens(reply.prompt_token_ids + reply.token_ids[:index], reply.token_ids[index], pad_to=longest)
    return await session.client.ask(query, list[LayerGuess])
