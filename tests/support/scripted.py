"""One end of a real socket, played by the test. With it the front and the client can be tested with no model."""

import asyncio
import time

from tests.support.driving import PATIENCE
from tpuchat.protocol import messages as m
from tpuchat.protocol import wire
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Hardware, Loaded, Plan, Reply, Setup

SETUP = Setup(
    model="team/model",
    revision=None,
    device="cpu",
    chip="CPU",
    dtype="float32",
    tp_size=1,
    tp_plan={},
    context=64,
    versions={},
)


class Peer:
    """`heard` holds every message that has been read, with those that `expect` passed over."""

    def __init__(self, reader, writer, decoder):
        self.heard, self._reader, self._writer, self._decoder = [], reader, writer, decoder

    def send(self, *messages):
        self.send_bytes(b"".join(map(wire.frame, messages)))

    def send_bytes(self, data):
        self._writer.write(data)

    async def expect(self, kind, where=lambda _: True):
        async with asyncio.timeout(PATIENCE / 10):
            while message := await wire.read(self._reader, self._decoder):
                self.heard.append(message)
                if isinstance(message, kind) and where(message):
                    return message
        raise AssertionError(f"The connection closed with no {kind}, after {self.heard[-5:]}")

    def all_heard(self, kind):
        return [message for message in self.heard if isinstance(message, kind)]

    def hang_up(self):
        self._writer.close()


async def until(condition):
    """Let the tasks under test run until `condition` holds, where they send nothing that says so."""
    deadline = time.monotonic() + PATIENCE / 10
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened"
        await asyncio.sleep(0.005)
    return result


def ready(options, pids=(1,)):
    plan = Plan(
        model=SETUP.model,
        hardware="CPU",
        dtype="float32",
        context=64,
        tp_size=1,
        reason="",
        valid_tp_sizes=[1],
        fits=True,
        max_context=64,
        memory_bytes=1,
        needed_bytes=1,
        weight_bytes_per_rank=[1],
        cache_bytes_per_rank=[1],
        rules={},
    )
    loaded = Loaded(
        options=options,
        setup=SETUP,
        hardware=Hardware(device="cpu", name="CPU", reason="", count=1, memory_bytes=1, tp_sizes=[1]),
        plan=plan,
        sampling=Sampling(),
        loop="static",
        has_chat_template=True,
        vocabulary=10,
        eos_ids=[],
        active_share=1,
    )
    return m.Ready(loaded, list(pids))


def records(reply_id, pieces):
    """What rank 0 sends for a reply with one token for each of these pieces of text."""
    tokens = [m.Token(reply_id, 7, piece, "", 0.01) for piece in pieces]
    whole = Reply(text="".join(pieces), token_ids=[7] * len(pieces), finish_reason="eos", setup=SETUP)
    return [m.Snapshot(reply_id, Reply(setup=SETUP)), *tokens, m.Snapshot(reply_id, whole)]
