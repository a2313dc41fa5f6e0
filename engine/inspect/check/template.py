"""Renders a short chat, to see how the chat template begins a prompt and ends a turn."""

import re
from collections.abc import Iterator
from typing import Any

from tpuchat.doctor.findings import Finding
from tpuchat.engine.inspect.check.reporting import collect
from tpuchat.engine.inspect.check.tokens import describe_token
from tpuchat.engine.text import reply_format, workarounds
from tpuchat.engine.text.jinja_template import ANSWER, QUESTION, ChatTemplate
from tpuchat.engine.text.template_settings import own_template
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.records import Turn

_MARKER = re.compile(r"\s*(<[^<>\s]+>)")


def check(vocabulary: Vocabulary) -> list[Finding]:
    """The EOS ids of `vocabulary` are those at which generate() stops."""
    if not vocabulary.tokenizer.chat_template:
        return [Finding("ok", "template", "There is no chat template, so the model continues text as it is typed.")]
    ending = ", and ends a turn with an EOS" if vocabulary.eos_ids else ""
    return collect("template", _faults(vocabulary), f"It renders a chat with no double BOS{ending}.")


def markers(vocabulary: Vocabulary) -> set[int]:
    """Return the added tokens that the template writes around a question and its answer."""
    if not vocabulary.tokenizer.chat_template:
        return set()
    try:
        text = _template_of(vocabulary.tokenizer).probe([Turn("user", QUESTION), Turn("assistant", ANSWER)], False)
    except Failure:  # `check` reports it.
        return set()
    return set(vocabulary.encode(text.replace(QUESTION, "").replace(ANSWER, ""))) & vocabulary.added_ids


def _template_of(tokenizer: Any) -> ChatTemplate:
    return ChatTemplate(tokenizer, own_template(tokenizer), "The chat template", {})


def _faults(vocabulary: Vocabulary) -> Iterator[Finding]:
    template = _template_of(vocabulary.tokenizer)
    try:
        _, prompt, _ = workarounds.acceptable(template, [Turn("user", QUESTION)])
    except Failure as failure:
        raise BadInput(failure.problem.cause, "Correct the template, or copy the base model's.") from failure
    yield from _double_bos(vocabulary, prompt)
    yield from _end_of_turn(vocabulary, template)


def _double_bos(vocabulary: Vocabulary, prompt: str) -> Iterator[Finding]:
    tokenizer = vocabulary.tokenizer
    bos, bos_id = tokenizer.bos_token, tokenizer.bos_token_id
    if bos_id is None:
        return
    if re.match(rf"(\s*{re.escape(bos)}){{2}}", prompt):
        message = f"A double BOS: the template begins every prompt with {bos} twice."
        yield Finding("error", "template", message, "Remove one from the template.")
    elif vocabulary.encode(prompt)[:1] == tokenizer.encode("a")[:1] == [bos_id]:
        message = (
            f"A double BOS if a rendered chat is tokenized as plain text: the template writes {bos}, and the tokenizer"
            " adds another. tpuchat and apply_chat_template add none."
        )
        fix = "In your training and serving code, tokenize a rendered chat with add_special_tokens=False."
        yield Finding("warning", "template", message, fix)


def _end_of_turn(vocabulary: Vocabulary, template: ChatTemplate) -> Iterator[Finding]:
    tokenizer, eos_ids, after = vocabulary.tokenizer, vocabulary.eos_ids, template.after_an_answer()
    lacks_eos = bool(eos_ids) and eos_ids.isdisjoint(vocabulary.encode(after))
    if lacks_eos and (marker := _MARKER.match(after)) and marker[1] not in tokenizer.get_vocab():
        message = f"It ends a turn with {marker[1]}, which is not an EOS, nor even a token of this tokenizer."
        fix = "Use the template that goes with this tokenizer, or add the token and make it an EOS."
    elif (end_id := reply_format.of_template(template, vocabulary).end_of_turn_id) is not None:
        message = (
            f"It ends a turn with {describe_token(tokenizer, end_id)}, which is not an EOS, so generate() writes on."
        )
        fix = f"Set eos_token_id to {sorted({*eos_ids, end_id})} in generation_config.json."
    elif lacks_eos:
        message = "It ends a turn with no EOS, so a model that is trained with it does not learn to stop."
        fix = "Write {{ eos_token }} after the assistant's message in the template."
    else:
        return
    yield Finding("warning", "template", message, fix)
