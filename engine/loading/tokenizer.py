"""Finding and loading the tokenizer that goes with a model."""

from typing import Any

from transformers import AutoTokenizer

from tpuchat.engine.loading.load_plan import LoadPlan
from tpuchat.errors import BadInput, summarize

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")


def require_tokenizer(load_plan: LoadPlan) -> None:
    source = load_plan.source
    if not source.gguf and not any(map(source.has, _TOKENIZER_FILES)):  # transformers would make an empty one.
        fix = "Save the tokenizer into the model's folder with save_pretrained."
        raise BadInput(f"{source.name} has no tokenizer files.", fix)


def load_tokenizer(load_plan: LoadPlan) -> Any:
    """Load the tokenizer. An adapter's own comes first, since fine-tuning often changes the chat template."""
    source = load_plan.adapter if load_plan.adapter and load_plan.adapter.has("tokenizer.json") else load_plan.source
    for name in ("tokenizer_config.json", "generation_config.json"):
        source.table(name)  # Refuses a damaged file with a clearer message than transformers gives.
    try:
        in_file = {"gguf_file": source.gguf, "config": load_plan.config} if source.gguf else {}
        trusted = load_plan.options.trust_remote_code
        return AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trusted, **in_file)
    except Exception as error:
        cause = f"The tokenizer of {source.name} cannot be read: {summarize(error)}"
        raise BadInput(cause, source.repair_hint("tokenizer.json")) from error
