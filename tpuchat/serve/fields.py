"""The fields that both kinds of completion request share, and how a request's body is checked."""

import re
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from tpuchat.config import json_schema
from tpuchat.errors import nearest
from tpuchat.protocol.options import MAX_CONTEXT, Sampling
from tpuchat.serve.errors import ApiError, unsupported
from tpuchat.text import one_line

MAX_N, MAX_STOPS = 128, 64
_SEEDS = 2**63
_SMALLEST_TOP_P = 1e-9  # OpenAI allows a top_p of 0. This has the same effect: only the likeliest token is kept.
_PLACE_OF_ERROR = re.compile(r" - at (?:`key` in )?`\$\.(.+)`$")
# These only label a request or speed it up, so the reply is the same without them.
_IGNORED = {
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
}


class _Unsupported(NamedTuple):
    no_op_value: object  # The one value that is accepted, since it asks for nothing.
    advice: str


_UNSUPPORTED = {
    "audio": _Unsupported(None, "Replies are text."),
    "best_of": _Unsupported(1, "Ask for n replies with logprobs, and pick the best."),
    "function_call": _Unsupported(None, "Use tool_choice."),
    "functions": _Unsupported([], "Use tools."),
    "modalities": _Unsupported(["text"], "Replies are text."),
    "store": _Unsupported(False, "Nothing is stored."),
    "suffix": _Unsupported("", "Write the model's own fill-in-the-middle tokens into the prompt."),
    "verbosity": _Unsupported("medium", "Ask for it in a message."),
    "web_search_options": _Unsupported(None, "Offer a search as one of your tools."),
}

# What to say about these fields, where the type checker's own words would not help.
_ADVICE = {
    "logit_bias": "Its keys are token ids, and its values are from -100 to 100.",
    "max_tokens": "Leave it out for the default.",
    "reasoning_effort": "Give none, low, medium or high.",
    "role": "Give system, developer, user, assistant or tool.",
    "tool_choice": "Give auto, none, required, or one of the tools.",
}
_OF_THE_OTHER_ROUTE = {"messages": "Use /v1/chat/completions.", "prompt": "Use /v1/completions."}

TokenCount = Annotated[int, Meta(ge=0, le=MAX_CONTEXT)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # It only pads the chunks.


class NamedSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is always enforced.


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def schema_json(self) -> str | None:
        if self.type != "json_schema":
            if self.json_schema:
                raise ApiError("A response_format with a json_schema needs the type json_schema.", "response_format")
            return '{"type": "object"}' if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError("A response_format of the type json_schema needs a json_schema.", "response_format")
        return json_schema.as_text(self.json_schema.schema, "The schema")


class CommonFields(Struct, kw_only=True):
    """None leaves a value to the server's settings, and then to the model's generation config."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOPS)] | None = None
    logit_bias: dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None

    @property
    def token_limit(self) -> int | None:
        """If both limits are given, both hold."""
        return min((one for one in (self.max_tokens, self.max_completion_tokens) if one is not None), default=None)

    def sampling(self, server_defaults: Sampling, model_defaults: Sampling) -> Sampling:
        """Lay these fields over the server's settings."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        given = {
            "temperature": self.temperature,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "max_new_tokens": self.token_limit or None,
            "top_p": _SMALLEST_TOP_P if self.top_p == 0 else self.top_p,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's clients write -1 to keep all.
            "seed": None if self.seed is None else self.seed % _SEEDS,
            "stop": None if stops is None else [stop for stop in stops if stop],
        }
        values = asdict(server_defaults) | {name: value for name, value in given.items() if value is not None}
        sampling = _converted(values, Sampling)
        # A model that is greedy by default would ignore these fields, so they bring OpenAI's default temperature.
        asks_to_sample = self.n > 1 or self.top_p not in (None, 1) or bool(given["top_k"] or self.min_p)
        if asks_to_sample and sampling.temperature is None and not model_defaults.temperature:
            return replace(sampling, temperature=1.0)
        return sampling


def with_seed_for_choice(sampling: Sampling, number: int) -> Sampling:
    """Each of a prompt's n replies takes the next seed, so that they differ and can still be repeated."""
    return sampling if sampling.seed is None else replace(sampling, seed=(sampling.seed + number) % _SEEDS)


_Fields = TypeVar("_Fields", bound=Struct)


def parse(body: bytes, kind: type[_Fields]) -> _Fields:
    """Return a request's fields. Raise ApiError for one that is invalid, unknown, or cannot be honoured."""
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"The body is not a JSON object: {one_line(str(error), 200)}.") from error
    values = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
    for name, value in values.items():
        if name in _UNSUPPORTED:
            if value != _UNSUPPORTED[name].no_op_value:
                raise unsupported(name, _UNSUPPORTED[name].advice)
        elif name not in kind.__struct_fields__:
            name = one_line(name, 80)
            hint = _OF_THE_OTHER_ROUTE.get(name) or nearest(name, kind.__struct_fields__, "Leave it out.")
            raise ApiError(f"This route has no field {name}. {hint}", name, code="unknown_parameter")
    for field in msgspec.structs.fields(kind):
        if field.required and field.name not in values:
            raise ApiError(f"The request has no {field.name}.", field.name, code="missing_required_parameter")
    return _converted(values, kind)


def _converted(values: dict[str, Any], kind: type[_Fields]) -> _Fields:
    try:
        return msgspec.convert(values, kind, str_keys=True)
    except msgspec.ValidationError as error:
        place = _PLACE_OF_ERROR.search(str(error))
        param = place[1].removesuffix("[...]") if place else None
        reason = one_line(_PLACE_OF_ERROR.sub("", str(error)), 200)
        advice = _ADVICE.get((param or "").rpartition(".")[2], "")
        message = f"{param or 'The request'} is not valid: {reason}. {advice}".strip()
        raise ApiError(message, param, code="invalid_value") from error
