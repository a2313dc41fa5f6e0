"""What is settled about a reply before the model runs: its prompt, its effective settings, and any refusal."""

import secrets
from typing import NamedTuple

from msgspec.structs import asdict, replace

from tpuchat.engine.text.chat_template import Prompt, PromptBuilder
from tpuchat.engine.text.text_stream import TextStream
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import BadInput
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Loaded, Reply

_LEAST_REPLY_SHARE = 4  # Old turns make way until a reply can have a quarter of the context.


class Opening(NamedTuple):
    request: Generate
    prompt: Prompt
    reply: Reply
    vocabulary: Vocabulary

    @property
    def ids(self) -> list[int]:
        return self.prompt.ids + self.request.start.ids

    def transcriber(self) -> TextStream:
        return TextStream(self.vocabulary, self.prompt.text, self.request.raw, self.reply.sampling.stop)


def open_reply(request: Generate, loaded: Loaded, vocabulary: Vocabulary) -> Opening:
    context = loaded.setup.context
    sampling, notices = _effective(request.sampling, loaded.sampling)
    if sampling.watermark != "off" and not request.watermark_keys:
        notices.append("The watermark uses keys that anyone can look up. Set your own watermark_keys in the config.")
    room = min(sampling.max_new_tokens or context, context // _LEAST_REPLY_SHARE)
    prompt = PromptBuilder(vocabulary.tokenizer, context).build(request.turns, request.raw, room)
    if request.start.logprobs and request.start.prompt_ids != prompt.ids:
        notices.append("The prompt has changed. The tokens that were kept show their probabilities under the old one.")
    reply = Reply(
        prompt_token_ids=prompt.ids,
        dropped_messages=prompt.dropped_messages,
        notices=notices + prompt.notices,
        sampling=sampling,
        setup=loaded.setup,
    )
    opening = Opening(request, prompt, reply, vocabulary)
    if len(opening.ids) >= context:
        raise BadInput("The context is full, so this reply cannot go on.", "Raise it with /set context N.")
    if (highest := max(opening.ids)) >= loaded.vocabulary:  # A TPU would look it up without complaint.
        cause = f"The prompt has the token {highest}, and the model knows only {loaded.vocabulary:,}."
        raise BadInput(cause, "Check that the tokenizer and the weights belong together.")
    return opening


def _effective(wanted: Sampling, defaults: Sampling) -> tuple[Sampling, list[str]]:
    given = {name: value for name, value in asdict(wanted).items() if value not in (None, ())}
    # The seed is always a known one, so that any reply can be made again.
    sampling = replace(defaults, **{"seed": secrets.randbelow(2**32)} | given)
    if "temperature" not in given and not sampling.temperature and given.keys() & {"top_k", "top_p", "min_p"}:
        return sampling, ["This model is greedy by default, so top-k, top-p and min-p need a temperature above 0."]
    return sampling, []
