"""Driving the engine's loop directly, with no socket, through a chat that appends, regenerates and edits."""

from tests.support import tiny
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.warmup import Runner
from tpuchat.protocol.messages import Compiled, Notice
from tpuchat.protocol.options import Sampling


class Collector:
    def __init__(self, sampler, count, group):
        self.sampler, self.count, self.group = sampler, count, group
        self.tokens, self.cached = [], None

    def prefilling(self, done, total):
        self.cached = done if self.cached is None else self.cached
        return True

    def choose(self, logits, own=None):
        self.tokens.append(
            self.group.share_number(self.sampler.choose(logits, own).token if self.group.is_leader else 0)
        )
        return self.tokens[-1] if len(self.tokens) < self.count else None


class Loop:
    def __init__(self, model, policy, mode="always", context=512, group=None):
        self.events, self.group = [], group or ControlGroup()
        compiles = CompileLog(self.events.append, model.device.type == "tpu")
        self.runner = Runner(model, policy, context, self.group, compiles, self.events.append)
        self.runner.prepare(mode)

    @property
    def notices(self):
        return [event.text for event in self.events if isinstance(event, Notice)]

    @property
    def compiles(self):
        return [event.compile for event in self.events if isinstance(event, Compiled)]

    def reply(self, prompt, count, **sampling):
        collector = Collector(self.runner.sampler(Sampling(**sampling), prompt, None), count, self.group)
        collector.drafts = self.runner.run(prompt, len(prompt) - 1, collector)
        return collector

    def play(self):
        """Each turn's prompt, reply and number of cached tokens."""
        turns = []

        def turn(prompt, count):
            reply = self.reply(prompt, count)
            turns.append((prompt, reply.tokens, reply.cached))
            return prompt + reply.tokens

        second = turn(tiny.ids(13), 10) + tiny.ids(37, seed=1)
        turn(second, 12)  # Append.
        turn(second, 5)  # Regenerate.
        edited = turn(second[:30] + tiny.ids(22, seed=2), 6)
        turn(edited + tiny.ids(290, seed=3), 6)  # Longer than a chunk.
        turn(tiny.ids(1, seed=4), 4)  # A new chat.
        return turns


def assert_tokens_are_transformers(turns, reference):
    assert [reply for _, reply, _ in turns] == [
        tiny.greedy(reference, prompt, len(reply)) for prompt, reply, _ in turns
    ]
