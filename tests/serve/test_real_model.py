"""The `openai` package against SmolLM2, with transformers as the oracle."""

import pydantic
import pytest
import torch

from tests.support import tiny
from tests.support.driving import SMOL

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
QUESTION = [{"role": "user", "content": "Name a river."}]


def test_a_chat_matches_transformers_streamed_or_not(smol):
    model, tokenizer = tiny.reference(SMOL)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    expected = tokenizer.decode(tiny.greedy(model, prompt, 6))
    request = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 6}

    whole = smol.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 6)
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == expected
    best_two = tiny.logprobs(model, prompt).topk(2).values.tolist()
    assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == pytest.approx(best_two, abs=1e-3)

    *chunks, last = smol.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[-1].choices[0].finish_reason, last.choices) == ("length", [])
    assert last.usage.total_tokens == len(prompt) + 6


def test_echo_gives_what_lm_eval_reads(smol):
    model, tokenizer = tiny.reference(SMOL)
    asked = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    answered = asked + tokenizer.encode("The Nile.")
    prompts = [tokenizer.encode("One, two, three, four, banana 😀"), answered, [100]]
    bias = {str(tokenizer.eos_token_id): 100}
    response = smol.completions.create(
        model=SMOL, prompt=prompts, max_tokens=1, temperature=0, logprobs=1, echo=True, logit_bias=bias
    )
    for ids, choice in zip(prompts, response.choices, strict=True):
        logprobs = model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
        written = [*ids, tokenizer.eos_token_id]
        found, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (found[0], tops[0], choice.text, choice.finish_reason) == (None, None, tokenizer.decode(ids), "stop")
        assert found[1:] == pytest.approx(
            [row[id].item() for row, id in zip(logprobs, written[1:], strict=True)], abs=1e-3
        )
        is_greedy = [logprob == max(top.values()) for logprob, top in zip(found[1:], tops[1:], strict=True)]
        assert is_greedy == (logprobs.argmax(-1) == torch.tensor(written[1:])).tolist()


def test_a_reply_parses_as_the_class_that_was_asked_for(smol):
    class River(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        kilometres: int = pydantic.Field(ge=1, le=7000)

    response = smol.chat.completions.parse(model=SMOL, messages=QUESTION, response_format=River, temperature=1, seed=0)
    assert isinstance(response.choices[0].message.parsed, River)
