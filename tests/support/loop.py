"""Driving the engine's own loop with no socket, through a chat that appends, regenerates and edits."""

import itertools
from types import SimpleNamespace

import torch

from tests.support import tiny, views
from tpuchat.engine.core import EngineCore
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.generation.request import PreparedRequest
from tpuchat.engine.inspect import attention
from tpuchat.engine.inspect.scorer import Scorer
from tpuchat.engine.queries import run_on_this_rank
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.warmup import Warmup
from tpuchat.engine.text.chat_template import Prompt
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.messages import Compiled, Generate, Notice
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.queries import MeasureActivations, MeasureAttention


class Loop:
    def __init__(self, model, backend, mode="always", context=512, group=None, fast_path=True, plain_obstacle=None):
        self.events, group = [], group or ControlGroup()
        compiles = CompileLog(self.events.append, backend)
        self.warmup = Warmup(model, backend, context, group, compiles, self.events.append)
        self.warmup.start(mode, fast_path, plain_obstacle)
        loaded = SimpleNamespace(
            setup=SimpleNamespace(context=context), hardware=SimpleNamespace(bytes_per_second=None)
        )
        self._model = SimpleNamespace(
            module=model, backend=backend, group=group, compiles=compiles, warmup=self.warmup, description=loaded
        )
        self._model.scorer = Scorer(model, backend, group, self.warmup, compiles, self.events.append)
        self._core, self._tokenizer = EngineCore(self._model, self.events.append), tiny.tokenizer()

    @property
    def runner(self):
        return self.warmup.runner

    @property
    def notices(self):
        return [event.text for event in self.events if isinstance(event, Notice)]

    @property
    def compiles(self):
        return [event.compile for event in self.events if isinstance(event, Compiled)]

    def reply(self, prompt, count, eos_ids=(), logprobs=None, cancel_at_step=None, bias=None, **sampling):
        """The finished reply. Its records are left in `records`."""
        request = Generate("", [], 0, Sampling(max_new_tokens=count, **sampling), raw=True, logprobs=logprobs)
        request.logit_bias = bias or {}
        self._model.vocabulary, self.records = Vocabulary(self._tokenizer, frozenset(eos_ids)), []
        steps = itertools.count()
        prepared = PreparedRequest(request, Prompt(prompt, "", len(prompt) - 1), [])
        self._core.generate(prepared, self.records.append, lambda: next(steps) == cancel_at_step)
        return self.records[-1].reply

    def ask(self, query):
        """What this rank finds for a query that every rank takes part in."""
        return run_on_this_rank(self._model, query)

    def score(self, query):
        return self._model.scorer.answers(query, self.ask(query), Vocabulary(self._tokenizer, frozenset()))

    def views(self, ids):
        """The score, the activations and the last head's attention, which is None if the model has none."""
        [score], activations = self.score(views.whole(ids)), self.ask(MeasureActivations(ids))
        weights = self.ask(MeasureAttention(ids))
        last_head = min(map(len, weights.values()), default=0) - 1
        return score, activations, attention.select(weights, None, last_head) if weights else None

    def play(self):
        """Each turn's prompt, reply and number of cached tokens."""
        turns = []

        def turn(prompt, count):
            reply = self.reply(prompt, count)
            assert len(reply.token_ids) == count
            turns.append((prompt, reply.token_ids, reply.cached_tokens))
            return prompt + reply.token_ids

        second = turn(tiny.ids(13), 10) + tiny.ids(37, seed=1)
        turn(second, 12)  # Append.
        turn(second, 5)  # Regenerate.
        edited = turn(second[:30] + tiny.ids(22, seed=2), 6)
        turn(edited + tiny.ids(290, seed=3), 6)  # Longer than a chunk.
        turn(tiny.ids(1, seed=4), 4)  # A new chat.
        return turns

    def play_past_the_ring(self):
        """Like `play`, with a chat that is longer than the ring of a tiny model's sliding window."""
        turns = []

        def turn(prompt, count):
            reply = self.reply(prompt, count)
            turns.append((prompt, reply.token_ids, reply.cached_tokens))
            return prompt + reply.token_ids

        second = turn(tiny.ids(1010), 30)[:1025] + tiny.ids(475, seed=1)  # The reply wraps around.
        turn(second, 6)
        turn(second, 6)  # Regenerate.
        turn(second[:1200] + tiny.ids(20, seed=2), 6)  # An edit that the ring still holds.
        turn(second[:300] + tiny.ids(20, seed=3), 6)  # One that it does not.
        return turns

    def play_without_compiling(self):
        with torch.compiler.set_stance("fail_on_recompile"):
            turns = self.play()
        assert self.notices == []
        assert not any(one.unexpected for one in self.compiles)
        return turns


def assert_tokens_are_transformers(turns, reference):
    assert [reply for _, reply, _ in turns] == [
        tiny.greedy(reference, prompt, len(reply)) for prompt, reply, _ in turns
    ]
