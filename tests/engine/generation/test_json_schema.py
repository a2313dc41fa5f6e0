"""A JSON schema, held against a model that writes at random."""

import json

import pytest
import torch
from transformers import LlamaTokenizer

from tests.support import scripted_model
from tests.support.driving import refusal, tpuchat_json
from tests.support.prompts import CHATML, HI, bytewise, prepared_for, reply_of
from tpuchat.config import json_schema
from tpuchat.engine.generation.outputs import PromptRead
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Start, Turn

PROPERTIES = {
    "name": {"type": "string", "maxLength": 3},
    "ages": {"type": "array", "maxItems": 2, "items": {"enum": [1, 20]}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["name", "ages"], "additionalProperties": False}
REQUEST = {"schema_json": json.dumps(SCHEMA)}
VALID = '{"name": "Ada", "ages": []}'
MENTIONS_THINK = "{# <think></think> #}" + CHATML
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"


def assert_matches(text):
    value = json.loads(text)
    assert set(value) == {"name", "ages"}
    assert len(value["name"]) <= 3
    assert set(value["ages"]) <= {1, 20}


def allows(tokenizer, written, schema=SCHEMA):
    prepared, _, vocabulary = prepared_for(tokenizer, request={"schema_json": json.dumps(schema)})
    [mask] = prepared.new_logits_processors(vocabulary)
    for token in vocabulary.encode(written):
        if mask.apply(torch.zeros(len(tokenizer)))[token] < 0:
            return False
        mask.accept(token)
    return True


def sentencepiece(**options):
    """A tokenizer of Llama 2's kind, which marks the start of a word and falls back to bytes."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "{", '"', "▁{", '▁"']
    merges = [("▁", "{"), ("▁", '"')]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab=vocab, merges=merges, chat_template=CHATML, **options)


@pytest.mark.parametrize("make_tokenizer", [bytewise, sentencepiece])
@pytest.mark.parametrize("seed", range(6))
def test_random_logits_still_give_json_that_matches(make_tokenizer, seed):
    tokenizer, sampling = make_tokenizer(eos_token="<|im_end|>"), Sampling(temperature=1, top_k=seed, seed=seed)
    sequence = Sequence(*prepared_for(tokenizer, request=REQUEST | {"sampling": sampling}))
    sampler, noise = sequence.new_host_sampler(), torch.Generator().manual_seed(seed)
    sequence.advance([PromptRead(0)])
    while not sequence.finish_reason:
        sequence.advance([sampler.sample(torch.randn(len(tokenizer) + 7, generator=noise))])
    assert sequence.finish_reason == "eos"
    assert_matches(sequence.final_snapshot([], 0).reply.text)


@pytest.mark.parametrize("specials", [[], ["<think>", "</think>"]])
@pytest.mark.parametrize(
    ("template", "allowed", "banned"),
    [
        (CHATML, [VALID], ["<think>", "Sure", VALID + "!", "{" + " " * 30, "{<eos>"]),
        (MENTIONS_THINK, [VALID, f"<think>a {{ b</think>\n\n{VALID}"], ["<think>a<eos>", "<think>a</think>b"]),
        (MENTIONS_THINK + "<think>\n", [f"a</think>{VALID}"], [VALID + "<eos>"]),
        (MENTIONS_THINK + "<think>\n\n</think>\n\n", [VALID], ["<think>"]),
    ],
)
def test_reasoning_is_free_only_where_the_template_has_it(specials, template, allowed, banned):
    tokenizer = bytewise(template, specials)
    assert [allows(tokenizer, text + "<eos>") for text in allowed] == [True] * len(allowed)
    assert [allows(tokenizer, text) for text in banned] == [False] * len(banned)


HAS_A = {"properties": {"a": {}}}


@pytest.mark.parametrize(
    ("schema", "allows_b"),
    [
        (HAS_A, False),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"anyOf": [HAS_A]}}}, False),
        ({"type": "object"}, True),
        (HAS_A | {"additionalProperties": True}, True),
        (HAS_A | {"required": ["b"]}, True),
        ({"allOf": [HAS_A, {"properties": {"b": {}}}]}, True),
    ],
)
def test_an_object_gets_no_unlisted_property_unless_its_schema_asks_for_that(schema, allows_b):
    assert allows(bytewise(), '{"a": 1', schema)
    assert allows(bytewise(), '{"a": 1, "b": 2}<eos>', schema) == allows_b


def test_a_misspelled_keyword_gets_a_notice_and_a_property_of_that_name_does_not():
    schema = {"properties": {"requird": {"tpye": "string", "x-note": 1}}}
    [notice] = prepared_for(bytewise(), request={"schema_json": json.dumps(schema)})[0].notices
    assert "tpye is no keyword" in notice
    assert not allows(bytewise(), '"Hello"', schema)


def test_an_answer_may_stand_in_the_models_own_block():
    tokenizer = bytewise(f"{{# {ANALYSIS} {FINAL} #}}" + CHATML, ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"])
    written = f"{ANALYSIS}hm<|end|>{FINAL}{VALID}<eos>"
    assert allows(tokenizer, written)
    assert reply_of(tokenizer, written, request=REQUEST).text == VALID


def test_a_continued_reply_goes_on_inside_its_json():
    tokenizer = bytewise()
    prepared, _, vocabulary = prepared_for(tokenizer, request=REQUEST | {"start": Start(tokenizer.encode('{"nam'))})
    [mask] = prepared.new_logits_processors(vocabulary)
    assert tokenizer.decode(mask.apply(torch.zeros(len(tokenizer))).isfinite().nonzero()[:, 0]) == "e"


def test_what_cannot_be_enforced_is_refused():
    def start(tokenizer, turns=HI, **request):
        return refusal(lambda: Sequence(*prepared_for(tokenizer, turns, request=REQUEST | request)))

    assert "uniqueItems" in start(bytewise(), schema_json='{"type": "array", "uniqueItems": true}')
    assert "Beam search" in start(bytewise(), sampling=Sampling(beams=2))
    assert "cannot be continued" in start(bytewise(), [*HI, Turn("assistant", "Well")])
    assert "no EOS" in start(bytewise("{{ messages[0].content }}", eos_token=None))


def test_json_that_is_cut_short_gets_a_notice():
    reply = reply_of(bytewise(), "{", request=REQUEST | {"sampling": Sampling(max_new_tokens=1)})
    assert "cut short" in reply.notices[0]


@pytest.mark.parametrize("wrapped", [SCHEMA, {"name": "n", "schema": SCHEMA}, {"json_schema": {"schema": SCHEMA}}])
def test_a_schema_file_may_be_in_openais_wrapper(tmp_path, wrapped):
    (file := tmp_path / "schema.json").write_text(json.dumps(wrapped, indent=2), encoding="utf-16")
    assert json.loads(json_schema.read(str(file))) == SCHEMA


@pytest.mark.parametrize(
    ("content", "words"), [("{,}", "line 1"), ("[]", "not an object"), ('{"city": "Oslo"}', "not look like")]
)
def test_a_file_that_is_no_schema_is_refused(tmp_path, content, words):
    (file := tmp_path / "schema.json").write_text(content)
    assert words in refusal(json_schema.read, str(file))


@pytest.mark.slow
@pytest.mark.parametrize("chips", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_on_a_tpu_a_schema_and_penalties_compile_nothing(tpu, tmp_path, chips):
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = [
        "-m",
        scripted_model.save(tmp_path / "model"),
        "--context=128",
        "--compile=always",
        f"--tp={chips}",
        "--keep",
    ]
    tpuchat_json("ask", "Hi", *flags, "--max-new-tokens=2")
    assert tpu.take_counts()["compile"]
    reply = tpuchat_json("ask", "Hi", *flags, f"--json-schema={file}", "--frequency-penalty=2", "--thinking=off")
    assert_matches(reply["text"])
    assert (reply["device"], reply["compiles"], tpu.take_counts()["compile"]) == ("tpu", [], 0)
