"""What a model's own files say about how to generate from it."""

from typing import Any, NamedTuple

from tpuchat.config.fields import FIELDS
from tpuchat.errors import BadInput
from tpuchat.protocol.options import Sampling

_DEFAULTS_OF_GENERATE = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "max_new_tokens": None,
    "stop": (),
}


class ModelSampling(NamedTuple):
    sampling: Sampling
    given_names: list[str]  # Of the settings that the generation config gives.
    notices: list[str]  # About values that no reply could use, which count as missing.


def eos_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every EOS that any of the model's files declares. They often disagree, and any of them ends a reply."""
    ids: set[int] = set()
    for holder in (model.generation_config, model.config, model.config.get_text_config(), tokenizer):
        declared = getattr(holder, "eos_token_id", None)
        if declared is None:
            continue
        for id in declared if isinstance(declared, list | tuple) else [declared]:
            if not isinstance(id, int | float) or id % 1:
                raise BadInput(f"The model's eos_token_id cannot be {id!r}.", "Give whole numbers in its config files.")
            ids.add(int(id))
    return sorted(ids)


def sampling(model: Any) -> ModelSampling:
    """The sampling settings of the model's generation config, with the defaults of generate() for the rest."""
    config, settings, notices = model.generation_config, {}, []
    for name in _DEFAULTS_OF_GENERATE:
        key = "stop_strings" if name == "stop" else name
        if (value := getattr(config, key, None)) is None:
            continue
        try:
            settings[name] = FIELDS[name].parse(0 if (name, value) == ("top_k", -1) else value)  # vLLM's "keep all".
        except BadInput:
            notices.append(f"The model's generation config has {key} = {value!r}, which is not valid and is ignored.")
    if config.do_sample is None:  # generate() is then greedy, whatever temperature the config gives.
        settings.pop("temperature", None)
    elif not config.do_sample:
        settings["temperature"] = 0.0
    defaults = _DEFAULTS_OF_GENERATE | ({} if config.do_sample else {"temperature": 0.0})
    return ModelSampling(Sampling(**defaults | settings), list(settings), notices)  # type: ignore[arg-type]
