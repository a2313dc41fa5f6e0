"""What a model's own files say about how to generate from it."""

from typing import Any

from tpuchat.protocol.options import Sampling


def eos_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every EOS that any of the model's files declares. They often disagree, and any of them ends a reply."""
    ids: set[int] = set()
    for holder in (model.generation_config, model.config, model.config.get_text_config(), tokenizer):
        declared = getattr(holder, "eos_token_id", None)
        ids.update([declared] if isinstance(declared, int) else declared or [])
    return sorted(ids)


def sampling(model: Any) -> Sampling:
    """The sampling settings of the model's generation config, with the defaults of generate() for the rest."""

    def setting(name: str, default: Any) -> Any:
        value = getattr(model.generation_config, name, None)
        return default if value is None else value

    stop = setting("stop_strings", [])
    return Sampling(
        temperature=float(setting("temperature", 1)) if setting("do_sample", False) else 0.0,
        top_k=max(setting("top_k", 50), 0),
        top_p=float(setting("top_p", 1) or 1),
        min_p=float(setting("min_p", 0)),
        repetition_penalty=float(setting("repetition_penalty", 1)),
        max_new_tokens=setting("max_new_tokens", None),
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
    )
