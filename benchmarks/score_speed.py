"""How fast `score` reads a text, against the prefill of the same tokens in the same engine. It should reach 0.7."""

import argparse
import asyncio
import time
from pydoc_data.topics import topics

from benchmarks.common import SMOL, fresh_home, report
from tpuchat.config.settings import Settings
from tpuchat.protocol.queries import Document, Piece, Tokenize
from tpuchat.session.scoring import Scoring
from tpuchat.session.session import Observer, Session
from tpuchat.session.windows import Windowing

ROUNDS = 5


async def prefill_speed(session: Session, text: str) -> float:
    session.chats.new()
    reply = await session.replies.wait_for(session.send(text))
    assert reply.cached_tokens < 8
    return (len(reply.prompt_token_ids) - reply.cached_tokens) / reply.timings.prefill_s


async def score_speed(session: Session, text: str) -> float:
    """By the client's clock, so tokenizing and the socket count too."""
    started = time.perf_counter()
    score = await Scoring(session, [Document(text, "the text")], Windowing()).of_model({})
    return score.tokens / (time.perf_counter() - started)


async def measure(model: str, device: str) -> None:
    chosen = {"model": model, "device": device, "context": 4096, "compile": "always", "raw": True, "max_new_tokens": 1}
    session = Session(Settings.load(chosen), Observer(), keep_warm=False)
    try:
        await session.controller.use(session.settings)
        pieces = await session.client.ask(Tokenize(topics["specialnames"] + topics["compound"]), list[Piece])
        for tokens in (256, 2040):
            # Each round has another text, so that none of it is in the cache. The first round pays for any compile.
            texts = ["".join(piece.text for piece in pieces[101 * round :][:tokens]) for round in range(ROUNDS + 1)]
            speeds = [(await score_speed(session, text), await prefill_speed(session, text)) for text in texts]
            report(f"Tokens a second on {tokens} tokens, score against prefill", *zip(*speeds[1:], strict=True))
    finally:
        await session.close(keep=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    with fresh_home():
        asyncio.run(measure(arguments.model, arguments.device))
