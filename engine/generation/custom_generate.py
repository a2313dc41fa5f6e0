"""Decoding with the generate() that a model brings in custom_generate/generate.py, which chooses its own tokens."""

from collections.abc import Generator
from functools import partial
from typing import Any

import torch

from tpuchat.catalog.source import Source
from tpuchat.engine.generation.outputs import LaunchedStep, PromptRead, finished_step
from tpuchat.engine.generation.request import PreparedRequest
from tpuchat.engine.generation.sampling import Sample
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.errors import BadInput, summarize

FILE = "custom_generate/generate.py"
_DEFAULT_TOKENS = 256  # Nothing is shown, and nothing can be cancelled, until the call returns.
_FILTERS = ("temperature", "top_k", "top_p", "min_p")


def install(model: Any, source: Source) -> None:
    """Make `model.generate` the function in the source's custom_generate folder. That runs its code."""
    try:
        generate = model.load_custom_generate(str(source.folder), trust_remote_code=True)
    except Exception as error:  # Importing it runs whatever its author wrote.
        cause = f"{FILE} of {source.name} cannot be loaded: {summarize(error)}"
        raise BadInput(cause, "Install what it needs, or leave out --trust-remote-code.") from error
    model.generate = partial(generate, model=model)


def is_installed(model: Any) -> bool:
    return "generate" in vars(model)


def require_supported(prepared: PreparedRequest) -> None:
    """Raise BadInput for a request that depends on tpuchat's own sampler."""
    if names := prepared.host_only_settings:
        cause = f"This model's {FILE} chooses its own tokens, so {names[0]} is not available."
        raise BadInput(cause, "Leave it out, or load the model without --trust-remote-code.", about=names[0])


def decode(model: Any, sequence: Sequence) -> Generator[LaunchedStep, None, None]:
    sampling, ids = sequence.sampling, torch.tensor([sequence.ids]).to(model.device)
    options = {name: getattr(sampling, name) for name in _FILTERS if sampling.temperature and getattr(sampling, name)}
    yield finished_step(PromptRead(0))
    torch.manual_seed(sampling.seed or 0)
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=sequence.max_tokens if sampling.max_new_tokens else min(sequence.max_tokens, _DEFAULT_TOKENS),
        do_sample=bool(sampling.temperature),
        repetition_penalty=sampling.repetition_penalty or 1.0,
        **options,
    )
    tokens = getattr(output, "sequences", output)[0, ids.shape[1] :].tolist()
    yield finished_step(*map(Sample, tokens))
    sequence.finish_reason = "length"  # The engine asks for another step only if no stop rule has applied.
