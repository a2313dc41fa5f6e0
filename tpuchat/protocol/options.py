"""Everything a user can set. Each field is a flag, a config key and a `/set` name, described once, here."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_MESSAGE_CHARACTERS = 4_000_000  # About a million tokens.
MAX_CHARACTERS_PER_TOKEN = 256  # A text with more than this for each token of the context is refused untokenized.
MAX_ALTERNATIVES = 20
MAX_CONTEXT = 2**24

Thinking = Literal["on", "off", "low", "medium", "high"]


def _about(description: str, expects: str = "") -> Meta:
    return Meta(description=description, extra={"expects": expects})


class EngineOptions(Struct, frozen=True, kw_only=True):
    """The settings that decide what is loaded. Changing one loads the model, or its adapter, again."""

    model: Annotated[str | None, _about("A Hub id, a folder or a gs:// URL")] = None
    device: Annotated[Literal["auto", "tpu", "cuda", "cpu"], _about("Where the model runs")] = "auto"
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], _about("The number format of the weights")] = (
        "auto"
    )
    quantize: Annotated[
        Literal["off", "int8"], _about("With int8, most weights take 8 bits, which is half the memory")
    ] = "off"
    context: Annotated[
        Annotated[int, Meta(ge=16, le=MAX_CONTEXT)] | None,
        _about("How many tokens of prompt and reply the cache holds", "a whole number from 16 to 16777216"),
    ] = None
    revision: Annotated[str | None, _about("A branch, tag or commit of a Hub model")] = None
    trust_remote_code: Annotated[bool, _about("Run Python code that comes with the model")] = False
    kernels: Annotated[bool, _about("Swap layers for Hub kernels")] = False
    adapter: Annotated[str | None, _about("A PEFT adapter: a Hub id, a folder or a gs:// URL")] = None
    tokenizer: Annotated[
        str | None, _about("A tokenizer in place of the model's own: a Hub id, a folder or a gs:// URL")
    ] = None
    compile: Annotated[
        Literal["auto", "always", "never"], _about("When to compile: auto while idle, always before the first reply")
    ] = "auto"
    fast_path: Annotated[
        Literal["on", "off"],
        _about("Turn it off to use plain torch.compile, if a chip fails on tpuchat's own programs"),
    ] = "on"
    tp: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | Literal["auto"],
        _about("How many chips to shard the model over", "auto, or a whole number from 1 to 4096"),
    ] = "auto"
    tp_rules: Annotated[dict[str, str], _about("tp_plan overrides", "a table of pattern = style")] = {}
    hosts: Annotated[
        tuple[str, ...], _about("The hosts of a slice, this one first (default: TPU_WORKER_HOSTNAMES)", "host names")
    ] = ()
    port: Annotated[
        int, Meta(ge=1, le=65535), _about("The port at which the hosts of a slice meet", "a port number")
    ] = 29500
    join_timeout: Annotated[
        int, Meta(ge=1, le=86400), _about("Seconds to wait for the hosts of a slice", "seconds, from 1 to 86400")
    ] = 300


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are chosen. None leaves the choice to the model's generation config."""

    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None,
        _about("How random a reply is; 0 always takes the likeliest token", "a number from 0 to 100"),
    ] = None
    top_k: Annotated[
        Annotated[int, Meta(ge=0, le=2**24)] | None,
        _about("Keep the k likeliest tokens; 0 keeps all", "a whole number from 0 to 16777216"),
    ] = None
    top_p: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _about("Keep the likeliest tokens whose probabilities add up to p", "a number above 0, up to 1"),
    ] = None
    min_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        _about("Drop tokens with less than this share of the top probability", "a number from 0 to 1"),
    ] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        _about("Above 1 discourages tokens already seen", "a number from 0.01 to 100"),
    ] = None
    presence_penalty: Annotated[
        Annotated[float, Meta(ge=-2, le=2)],
        _about("Subtracted from the logit of each token that the reply already has", "a number from -2 to 2"),
    ] = 0.0
    frequency_penalty: Annotated[
        Annotated[float, Meta(ge=-2, le=2)],
        _about("Subtracted from a token's logit for each time that it is in the reply", "a number from -2 to 2"),
    ] = 0.0
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        _about("The same seed repeats a reply", "a whole number from 0 to 2^63 - 1"),
    ] = None
    max_new_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**24)] | None,
        _about("The longest reply, in tokens", "a whole number from 1 to 16777216"),
    ] = None
    stop: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...], _about("End the reply at this text", "text that is not empty")
    ] = ()
    drafting: Annotated[Literal["on", "off"], _about("Guess several tokens ahead from the prompt, for speed")] = "on"
    beams: Annotated[
        int,
        Meta(ge=1, le=16),
        _about("How many beams to search; 1 turns beam search off", "a whole number from 1 to 16"),
    ] = 1
    watermark: Annotated[Literal["off", "green", "synthid"], _about("Mark the reply, so that it can be detected")] = (
        "off"
    )
    json_schema: Annotated[str | None, _about("A file with a JSON schema that each reply must match")] = None


class Templating(Struct, frozen=True, kw_only=True):
    """How a conversation becomes a prompt. None leaves the choice to the model's chat template."""

    thinking: Annotated[Thinking | None, _about("Set the chat template's own switch for reasoning")] = None
    template_args: Annotated[
        dict[str, Any], _about("Other variables of the chat template", "KEY=VALUE, where VALUE is JSON or a string")
    ] = {}
    chat_template: Annotated[str | None, _about("A file with a chat template in place of the model's own")] = None


class Preferences(Struct, frozen=True, kw_only=True):
    """The settings that only the client acts on."""

    system: Annotated[str | None, _about("The system prompt")] = None
    raw: Annotated[bool, _about("Complete the text as typed, with no chat template")] = False
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None,
        _about("How many alternatives to record for each token", f"a whole number from 0 to {MAX_ALTERNATIVES}"),
    ] = None
    theme: Annotated[str | None, _about("The app's colours")] = None
    # Not among the sampling values, which are stored and exported with each reply.
    watermark_keys: Annotated[
        tuple[Annotated[int, Meta(ge=1, lt=2**31)], ...],
        _about("The watermark's secret keys; the green method uses the first", "whole numbers from 1 to 2^31 - 1"),
    ] = ()
    keep_warm_minutes: Annotated[
        float,
        Meta(ge=0, le=10080),
        _about("How long the model stays loaded once nothing is using it", "minutes, from 0 to 10080"),
    ] = 30.0
