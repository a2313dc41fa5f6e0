"""A request's way from turns to a prompt, and a scripted reply's way from tokens to text, with no model."""

from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tpuchat.engine.generation.outputs import PromptRead
from tpuchat.engine.generation.request import prepare
from tpuchat.engine.generation.sampling import Sample
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.messages import Generate, Token
from tpuchat.protocol.options import Sampling, Templating
from tpuchat.protocol.records import Turn

HISTORY = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML = HISTORY + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
HI = [Turn("user", "Hi")]


def bytewise(template=CHATML, specials=(), **options):
    """A tokenizer with one token for each byte, which can spell anything."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"eos_token": "<eos>", "extra_special_tokens": ["<|im_start|>", "<|im_end|>", *specials]} | options
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **options)


def prepared_for(tokenizer, turns=HI, context=4096, raw=False, request=None, **templating):
    """`request` has more fields for the Generate."""
    vocabulary = Vocabulary(tokenizer, frozenset({tokenizer.eos_token_id} - {None}))
    loaded = SimpleNamespace(
        setup=SimpleNamespace(context=context, tp_size=1),
        hardware=SimpleNamespace(bytes_per_second=None),
        sampling=Sampling(),
        vocabulary=len(tokenizer),
    )
    request = Generate("", turns, 0, raw=raw, templating=Templating(**templating), **request or {})
    return prepare(request, loaded, vocabulary), loaded, vocabulary


def prompt_for(*arguments, **options):
    """The prompt, with all of the request's notices."""
    prepared = prepared_for(*arguments, **options)[0]
    prepared.prompt.notices = prepared.notices
    return prepared.prompt


def reply_of(tokenizer, written, turns=HI, **options):
    """The reply of a model that writes this text, or these ids. What was streamed must be how it begins."""
    sequence = Sequence(*prepared_for(tokenizer, turns, **options))
    ids = sequence.vocabulary.encode(written) if isinstance(written, str) else written
    records = sequence.advance([PromptRead(0), *(Sample(id, None) for id in ids)])
    reply = sequence.final_snapshot([], 0).reply
    assert reply.text.startswith("".join(record.text for record in records if isinstance(record, Token)))
    return reply
