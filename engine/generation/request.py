"""From a client's request to all that is decided about its reply before the model runs. Only rank 0 does this."""

import json
import secrets

from msgspec import Struct
from msgspec.structs import asdict, replace

from tpuchat.engine.generation import schema_reading
from tpuchat.engine.generation.host_sampler import LogitsProcessor
from tpuchat.engine.generation.json_grammar import grammar_for
from tpuchat.engine.generation.json_mask import JsonMask
from tpuchat.engine.generation.penalties import Penalties
from tpuchat.engine.text import template_settings, tool_calls
from tpuchat.engine.text.chat_template import Prompt, PromptBuilder
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import BadInput
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import Sampling, Thinking
from tpuchat.protocol.records import Loaded

_MIN_REPLY_SHARE = 4  # Old turns are dropped until a reply can have a quarter of the context.


class PreparedRequest(Struct, tag=True):
    """What every rank needs to write the same reply."""

    request: Generate  # With every sampling setting filled in, and without the turns, which `prompt` replaces.
    prompt: Prompt
    notices: list[str]
    thinking: Thinking | None = None  # What the template's switch was set to.
    grammar: str | None = None  # Of a reply that must match a JSON schema.

    @property
    def uses_beams(self) -> bool:
        """A reply that goes on from given tokens is never a beam search."""
        return self.request.sampling.beams > 1 and not self.request.start.ids

    def new_logits_processors(self, vocabulary: Vocabulary) -> list[LogitsProcessor]:
        """Return this reply's logits processors. They have already been given the tokens in `request.start`."""
        request, sampling = self.request, self.request.sampling
        processors: list[LogitsProcessor] = []
        if sampling.presence_penalty or sampling.frequency_penalty or request.logit_bias:
            processors.append(Penalties(sampling.presence_penalty, sampling.frequency_penalty, request.logit_bias))
        if self.grammar:
            processors.append(JsonMask(self.grammar, vocabulary, self.prompt.eos_ids(vocabulary)))
        for processor in processors:
            for token in request.start.ids:
                processor.accept(token)
        return processors

    @property
    def host_only_settings(self) -> list[str]:
        """The names of the settings in use that neither beam search nor a model's own generate() would apply."""
        sampling = self.request.sampling
        values = {
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": self.request.logit_bias,
            "json_schema": self.grammar,
        }
        return [name for name, value in values.items() if value]


def prepare(request: Generate, loaded: Loaded, vocabulary: Vocabulary) -> PreparedRequest:
    """Build the prompt and fill in the settings, or raise BadInput if the loaded model cannot serve the request."""
    if not (request.turns or request.prompt_ids):
        raise BadInput("The request has no message to reply to.", "Send one.")
    sampling, notices = _effective(request.sampling, loaded.sampling)
    request = replace(request, sampling=sampling)
    if sampling.watermark != "off" and not request.watermark_keys:
        notices.append("The watermark uses keys that anyone can look up. Set your own watermark_keys in the config.")
    if request.prompt_ids:
        prompt, thinking = Prompt(request.prompt_ids, "", stable_prefix_len=len(request.prompt_ids)), None
    else:
        prompt, thinking = _prompt_of_turns(request, vocabulary, loaded.setup.context)
    if request.start.logprobs and request.start.prompt_ids != prompt.ids:
        notices.append("The prompt has changed. The tokens that were kept show their probabilities under the old one.")
    grammar = None
    if request.schema_json:
        schema = json.loads(request.schema_json)
        grammar = grammar_for(schema_reading.closed(schema), prompt, vocabulary)
        notices += schema_reading.notices_of(schema)
    for_every_rank = replace(request, turns=[], prompt_ids=[], template_source=None, tools_json=None)
    prepared = PreparedRequest(for_every_rank, prompt, notices + prompt.notices, thinking, grammar)
    _require_servable(prepared, loaded)
    return prepared


def _prompt_of_turns(request: Generate, vocabulary: Vocabulary, context: int) -> tuple[Prompt, Thinking | None]:
    """Return the prompt, and what the template's thinking switch was set to."""
    reply_room = min(request.sampling.max_new_tokens or context, context // _MIN_REPLY_SHARE)
    template, thinking, notices = template_settings.configure(request, vocabulary.tokenizer)
    if template and request.turns[-1].role == "assistant" and (request.tools_json or request.schema_json):
        about, what = ("tools", "tools") if request.tools_json else ("json_schema", "a JSON schema")
        cause = f"A message of the assistant's cannot be continued with {what}."
        raise BadInput(cause, "End the conversation with the user's message.", about)
    prompt = PromptBuilder(vocabulary, template, context).build(request.turns, reply_room, request.keep_all_turns)
    prompt.notices = notices + prompt.notices
    if template and request.tools_json and not request.schema_json:
        prompt.tool_call_format = tool_calls.format_of(template, vocabulary.tokenizer, request.tools_json)
    return prompt, thinking


def _require_servable(prepared: PreparedRequest, loaded: Loaded) -> None:
    request, prompt = prepared.request, prepared.prompt
    ids = prompt.ids + request.start.ids
    if len(ids) >= loaded.setup.context:
        raise BadInput("The context is full, so this reply cannot go on.", "Raise it with /set context N.", "context")
    if request.start.ids and request.start.ids[-1] == prompt.end_of_turn_id:
        raise BadInput("That token ends the reply, so there is nothing to continue from.", "Pick another.")
    if max(ids) >= loaded.vocabulary:  # A TPU would look it up without complaint.
        cause = f"The prompt has the token {max(ids)}, and the model knows only {loaded.vocabulary:,}."
        raise BadInput(cause, "Check that the tokenizer and the weights belong together.")
    if prepared.uses_beams and loaded.setup.tp_size > 1:
        raise BadInput("Beam search runs on one chip only.", "Set beams to 1, or load the model with --tp 1.")
    if prepared.uses_beams and request.sampling.watermark != "off":
        raise BadInput("Beam search cannot be watermarked.", "Set beams to 1, or turn the watermark off.")
    if prepared.uses_beams and (names := prepared.host_only_settings):
        raise BadInput(f"Beam search cannot apply {names[0]}.", f"Set beams to 1, or leave out {names[0]}.")


def _effective(wanted: Sampling, defaults: Sampling) -> tuple[Sampling, list[str]]:
    """Lay the user's settings over the model's. Returns them, and notices about them."""
    given = {name: value for name, value in asdict(wanted).items() if value not in (None, ())}
    # A reply always gets a known seed, so that it can be made again and so that every rank draws the same numbers.
    given.setdefault("seed", secrets.randbelow(2**32))
    sampling = replace(defaults, **given)
    has_a_filter = wanted.top_k or wanted.min_p or wanted.top_p not in (None, 1)
    if has_a_filter and wanted.temperature is None and not sampling.temperature:
        return sampling, ["This model is greedy by default, so top-k, top-p and min-p need a temperature above 0."]
    return sampling, []
