"""python -m benchmarks.host_time: the engine's Python time for each token, around a model that takes no time."""

import socket
import statistics
import subprocess
import time
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.common import SMOL
from tpuchat.engine.backends.base import POLICIES
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.generation.request import open_reply
from tpuchat.engine.generation.sampling import ChipSampler, Sampler, choose_on_chip
from tpuchat.engine.generation.sequence import LeadingDriver
from tpuchat.engine.runtime.model_runner import Shape, StaticDecoder
from tpuchat.engine.server.connection import ClientConnection
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Setup, Turn

VOCABULARY = 151_936
TOKENS = 2000
SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95, max_new_tokens=TOKENS)  # Qwen3's own.


def milliseconds_a_token(tokenizer: Any, on_chip: bool, alternatives: int | None) -> float:
    logits = torch.randn(VOCABULARY)
    logits[1000:1020] += 10
    chosen = choose_on_chip(logits, torch.zeros(VOCABULARY, dtype=torch.bool), torch.tensor([0.6, 20, 0.95, 0, 1, 0.5]))
    setup = Setup(
        model="", revision=None, device="", chip="", dtype="", tp_size=1, tp_plan={}, context=4096, versions={}
    )
    loaded = SimpleNamespace(setup=setup, sampling=Sampling(), vocabulary=VOCABULARY)
    cache = SimpleNamespace(tokens=[], is_recurrent=False, reuse_for=lambda _: 0, rewind=lambda _: None)
    decoder = StaticDecoder(SimpleNamespace(device=torch.device("cpu")), cache, POLICIES["tpu"], 4096)
    for shape in (Shape("prefill", 256, 4096), Shape("decode", 1, 4096)):
        decoder.rehearse(shape, lambda *_: (logits,))
        cache.tokens.clear()

    ours, theirs = socket.socketpair()
    with subprocess.Popen(["cat"], stdin=theirs, stdout=subprocess.DEVNULL):
        stream, client = (
            ReplyStream(Generate("", [Turn("user", "Hi")], 0, SAMPLING, logprobs=alternatives)),
            ClientConnection(ours),
        )
        stream.follow(client.send)
        opening = open_reply(stream.request, loaded, Vocabulary(tokenizer, frozenset()))
        arguments = (SAMPLING, opening.ids, alternatives)
        sampler = ChipSampler(lambda *_: chosen, *arguments) if on_chip else Sampler(*arguments)
        started = time.perf_counter()
        decoder.run(opening.ids, 0, LeadingDriver(stream, opening, loaded, sampler, ControlGroup(), lambda _: None))
        seconds = time.perf_counter() - started
        client.close()
    return 1000 * seconds / TOKENS


if __name__ == "__main__":
    smol = AutoTokenizer.from_pretrained(SMOL)
    for where, on_chip in (("a chip", True), ("the host", False)):
        for alternatives in (None, 5):
            cost = statistics.median(milliseconds_a_token(smol, on_chip, alternatives) for _ in range(5))
            print(f"sampling on {where}, {alternatives or 'no'} alternatives: {cost:.3f} ms a token")
