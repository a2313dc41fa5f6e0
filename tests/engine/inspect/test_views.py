"""Score, activations and attention in the engine, against plain transformers and torch."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import backends, tiny, views
from tests.support.driving import SMOL, refusal
from tests.support.loop import Loop
from tpuchat.engine.inspect import attention, losses
from tpuchat.engine.inspect.documents import Encoder
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.queries import (
    Document,
    Encode,
    MeasureActivations,
    MeasureAttention,
    NonFinite,
    ScoreWindows,
    Window,
)
from tpuchat.protocol.records import Turn

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def on_cpu(model):
    return Loop(model, backends.cpu(), "never")


@pytest.mark.parametrize(("kind", "padded"), [("gemma2", False), ("gpt_oss", True), ("qwen3_5", True), ("gpt2", False)])
def test_the_views_are_transformers_and_leave_the_chat_as_it_was(kind, padded):
    model = tiny.model(kind)
    loop = Loop(model, backends.AsTpu(), "auto") if padded else on_cpu(model)
    prompt, ids = tiny.ids(20), tiny.ids(275, seed=1)  # More than one chunk of rows, and of the attention's cache.
    reply, programs = loop.reply(prompt, 4), dict(loop.runner.programs)
    cache = [tensor.clone() for tensor in loop.runner.cache.kv_buffers + loop.runner.cache.states]
    before = [(set(vars(module)), dict(module._forward_hooks)) for module in model.modules()]
    implementation = model.config._attn_implementation

    found = loop.views(ids)
    errors = views.largest_errors(tiny.model(kind), ids, *found)
    assert max(errors.values()) < 1e-3, errors
    assert found[2].layers == ([1] if kind == "qwen3_5" else [0, 1])

    assert [(set(vars(module)), dict(module._forward_hooks)) for module in model.modules()] == before
    assert (model.config._attn_implementation, loop.runner.programs, loop.notices) == (implementation, programs, [])
    assert all(map(torch.equal, cache, loop.runner.cache.kv_buffers + loop.runner.cache.states))
    assert loop.reply(prompt, 4).token_ids == reply.token_ids


def test_attention_never_makes_a_matrix_of_the_whole_text():
    model, largest = tiny.model("llama"), {}
    loop = Loop(model, backends.cpu(), "never", context=4096)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                largest[tokens] = max(largest.get(tokens, 0), result.numel())
            return result

    for tokens in (1025, 4096):
        with Watching():
            loop.ask(MeasureAttention(tiny.ids(tokens)))
    assert largest[4096] < 4.1 * largest[1025]


def test_attention_names_the_layers_and_heads_that_exist():
    weights = on_cpu(tiny.model("qwen3_5")).ask(MeasureAttention(ids := tiny.ids(9)))
    [expected] = views.attention_rows(tiny.model("qwen3_5"), ids)
    assert attention.select(weights, 1, None).weights == pytest.approx(expected.mean(0).tolist(), abs=1e-5)
    assert refusal(attention.select, weights, 0, None) == "There is no attention in layer 0.\nChoose from 1."
    assert refusal(attention.select, weights, 1, 4) == "There is no head 4.\nChoose from 0 to 3."


def test_a_window_is_padded_to_a_few_lengths_and_its_decoder_runs_once():
    model, calls = tiny.model("llama"), []
    loop = Loop(model, backends.AsTpu(), "auto", context=600)
    for length in (2, 100, 128, 129, 300, 513, 600):
        loop.score(ScoreWindows([Window(tiny.ids(length), [length - 1])], pad_to=600))
    assert [one.shape for one in loop.compiles if one.kind == "score"] == [f"{n} tokens" for n in (128, 256, 512, 600)]
    model.model.layers[0].register_forward_hook(lambda *_: calls.append("layer"))
    model.lm_head.register_forward_hook(lambda _, __, logits: calls.append(logits.shape[1]))
    loop.score(ScoreWindows([Window(tiny.ids(600), [5])], pad_to=600))
    assert calls == ["layer", 256, 256, 88]


@pytest.mark.parametrize("output", range(4))
def test_a_scoring_program_that_is_wrong_is_not_used(output):
    def fault(step):
        return lambda: tuple(one.flip(0) if index == output else one for index, one in enumerate(step.run()))

    loop, ids = Loop(tiny.model("llama"), backends.Faulty(128, fault), "auto"), tiny.ids(100)
    [score] = loop.score(ScoreWindows([Window(ids, list(range(1, 100)))], pad_to=512))
    assert score.losses == pytest.approx(views.losses(tiny.model("llama"), ids).tolist(), abs=1e-3)
    assert loop.notices == [
        "Scoring runs one operation at a time, which is slower, because its program did not agree with a plain "
        "forward pass."
    ]


@pytest.mark.parametrize(("vocabulary", "top"), [(250, 64), (1001, 64), (5000, 3), (40, 64), (250, 1)])
def test_the_top_tokens_are_torchs(vocabulary, top):
    logits = torch.randn(5, vocabulary, generator=torch.Generator().manual_seed(0))
    found = losses.summarize(logits, torch.zeros(5, 1, dtype=torch.long), top)
    expected = logits.log_softmax(-1).topk(min(top, vocabulary))
    assert (found.top_ids.tolist(), found.top_logprobs.tolist()) == (
        expected.indices.tolist(),
        expected.values.tolist(),
    )


def test_kl_is_exact_over_the_whole_vocabulary_and_a_lower_bound_over_the_top():
    ids = tiny.ids(30)
    first, second = (tiny.model("llama", seed=seed) for seed in (0, 1))
    p, q = (model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1) for model in (first, second))
    exact = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    of_first, of_second, targets = on_cpu(first), on_cpu(second), list(range(1, 30))

    def kl(top, loop):
        [reference] = of_first.score(ScoreWindows([Window(ids, targets)], 32, keep_top=top))
        return torch.tensor(loop.score(ScoreWindows([Window(ids, targets, reference.top)], 32))[0].kl)

    assert kl(250, of_second).tolist() == pytest.approx(exact.tolist(), abs=1e-4)
    assert ((0.8 * exact < kl(64, of_second)) & (kl(64, of_second) <= exact)).all()
    assert kl(64, of_first).max() == 0


def broken(name, value=torch.nan, dtype=torch.float32):
    model = tiny.model("llama").to(dtype)
    model.get_parameter(name).flatten()[0] = value
    return model


@pytest.mark.parametrize(
    ("weight", "finite_layers"),
    [("model.layers.1.mlp.up_proj.weight", 1), ("model.layers.0.input_layernorm.weight", 0), ("lm_head.weight", 2)],
)
def test_the_first_nan_is_found_in_a_model_that_cannot_reply(weight, finite_layers):
    loop = on_cpu(broken(weight))
    found = loop.ask(MeasureActivations(tiny.ids(9)))
    assert found.first_non_finite == NonFinite(weight.removesuffix(".weight"), "NaN", weight)
    assert [layer.norm is not None for layer in found.layers] == [index < finite_layers for index in range(2)]
    assert "`tpuchat activations`" in refusal(loop.score, views.whole(tiny.ids(9)))
    assert "`tpuchat activations`" in refusal(loop.reply, tiny.ids(9), 2)


def test_an_overflow_is_laid_to_the_module_that_computed_it():
    model = tiny.model("llama").half()
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight *= 1000
    mlp.up_proj.weight *= 1000  # Each of their outputs fits in float16, but the product does not.
    found = on_cpu(model).ask(MeasureActivations(tiny.ids(9)))
    assert found.first_non_finite == NonFinite("model.layers.1.mlp", "infinity", None)


def test_padding_does_not_meet_a_nan_that_the_prompt_avoids():
    loop = Loop(broken("model.embed_tokens.weight"), backends.AsTpu(), "never", context=64)
    assert loop.ask(MeasureActivations(tiny.ids(9))).first_non_finite is None
    assert loop.ask(MeasureActivations([9, 0])).first_non_finite.module == "model.embed_tokens"


def encoded(tokenizer, content, eos_ids=(), **query):
    encoder = Encoder(Encode([], **query), Vocabulary(tokenizer, frozenset(eos_ids)), context=64)
    return encoder.encode(Document(content, "line 3 of chats.jsonl"))


def scored_text(found):
    return "".join(found.texts[position] for position in found.scored)


@pytest.mark.slow
def test_a_chat_is_scored_on_the_assistants_tokens_as_transformers_marks_them():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    said = ["Hi", "7 cafés ☕", "x", "x", "And?", "x is 7"]
    turns = [Turn(("user", "assistant")[index % 2], text) for index, text in enumerate(said)]
    found = encoded(tokenizer, turns, [tokenizer.eos_token_id])
    assert scored_text(found) == "".join(f"{text}<|im_end|>" for text in said[1::2])
    assert (found.scored_bytes, found.starts_with_bos) == (len("".join(said[1::2]).encode()), False)

    marking = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}"
    )
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    theirs = tokenizer.apply_chat_template(messages, chat_template=marking, return_assistant_tokens_mask=True)
    ours = encoded(tokenizer, turns, [tokenizer.eos_token_id], template_source=marking)
    assert (ours.ids, ours.scored) == (
        theirs["input_ids"],
        [at for at, on in enumerate(theirs["assistant_masks"]) if on],
    )

    text = encoded(tokenizer, "Tea or café ☕?\n")
    assert ("".join(text.texts), text.scored_bytes) == ("Tea or café ☕?\n", len(scored_text(text).encode()))


@pytest.mark.parametrize(
    ("replies", "scored"),
    [
        ([Turn("assistant", "w10 w11", cut_short=True)], "w10w11"),
        ([Turn("assistant", "w10", cut_short=True), Turn("assistant", " w11", continues=True)], "w10w11<end>"),
        (
            [Turn("assistant", "w10", cut_short=True), Turn("assistant", " w11", continues=True, cut_short=True)],
            "w10w11",
        ),
    ],
)
def test_a_reply_is_scored_as_the_model_wrote_it(replies, scored):
    found = encoded(tiny.tokenizer(), [Turn("user", "w9"), *replies], eos_ids=[1])
    assert (found.ids, scored_text(found)) == ([3, 9, 1, 4, 10, 11, 1], scored)


def test_a_chat_without_a_template_is_refused_with_its_line():
    chat = [Turn("user", "w9"), Turn("assistant", "w10 w11")]
    assert scored_text(encoded(tiny.tokenizer(), chat, eos_ids=[1])) == "w10w11<end>"
    message = refusal(encoded, tiny.tokenizer(template=None), chat)
    assert message.startswith("The chat in line 3 of chats.jsonl cannot be scored. The model has no chat template.")
