"""From a client's request to all that is decided about its reply before the model runs. Only rank 0 does this."""

import secrets

from msgspec import Struct
from msgspec.structs import asdict, replace

from tpuchat.engine.text import template_settings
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

    @property
    def uses_beams(self) -> bool:
        """A reply that goes on from given tokens is never a beam search."""
        return self.request.sampling.beams > 1 and not self.request.start.ids


def prepare(request: Generate, loaded: Loaded, vocabulary: Vocabulary) -> PreparedRequest:
    """Build the prompt and fill in the settings, or raise BadInput if the loaded model cannot serve the request."""
    if not request.turns:
        raise BadInput("The request has no message to reply to.", "Send one.")
    context = loaded.setup.context
    sampling, notices = _effective(request.sampling, loaded.sampling)
    if sampling.watermark != "off" and not request.watermark_keys:
        notices.append("The watermark uses keys that anyone can look up. Set your own watermark_keys in the config.")
    reply_room = min(sampling.max_new_tokens or context, context // _MIN_REPLY_SHARE)
    template, thinking, template_notices = template_settings.configure(request, vocabulary.tokenizer)
    prompt = PromptBuilder(vocabulary, template, context).build(request.turns, reply_room)
    if request.start.logprobs and request.start.prompt_ids != prompt.ids:
        notices.append("The prompt has changed. The tokens that were kept show their probabilities under the old one.")
    for_every_rank = replace(request, sampling=sampling, turns=[], template_source=None)
    prepared = PreparedRequest(for_every_rank, prompt, notices + template_notices + prompt.notices, thinking)

    ids = prompt.ids + request.start.ids
    if len(ids) >= context:
        raise BadInput("The context is full, so this reply cannot go on.", "Raise it with /set context N.")
    if request.start.ids and request.start.ids[-1] == prompt.end_of_turn_id:
        raise BadInput("That token ends the reply, so there is nothing to continue from.", "Pick another.")
    if max(ids) >= loaded.vocabulary:  # A TPU would look it up without complaint.
        cause = f"The prompt has the token {max(ids)}, and the model knows only {loaded.vocabulary:,}."
        raise BadInput(cause, "Check that the tokenizer and the weights belong together.")
    if prepared.uses_beams and loaded.setup.tp_size > 1:
        raise BadInput("Beam search runs on one chip only.", "Set beams to 1, or load the model with --tp 1.")
    if prepared.uses_beams and sampling.watermark != "off":
        raise BadInput("Beam search cannot be watermarked.", "Set beams to 1, or turn the watermark off.")
    return prepared


def _effective(wanted: Sampling, defaults: Sampling) -> tuple[Sampling, list[str]]:
    """Lay the user's settings over the model's. Returns them, and notices about them."""
    given = {name: value for name, value in asdict(wanted).items() if value not in (None, ())}
    # A reply always gets a known seed, so that it can be made again and so that every rank draws the same numbers.
    given.setdefault("seed", secrets.randbelow(2**32))
    sampling = replace(defaults, **given)
    if "temperature" not in given and not sampling.temperature and given.keys() & {"top_k", "top_p", "min_p"}:
        return sampling, ["This model is greedy by default, so top-k, top-p and min-p need a temperature above 0."]
    return sampling, []
