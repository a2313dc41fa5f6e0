"""The engine's way from a name to a model, in this process."""

from tests.support import backends
from tpuchat import chips
from tpuchat.engine.backends import detect
from tpuchat.engine.loading import load_plan, preflight, weights
from tpuchat.engine.loading.tokenizer import load_tokenizer
from tpuchat.protocol.messages import Notice
from tpuchat.protocol.options import EngineOptions


def prepare(model, chip=None, **options):
    hardware = detect.hypothetical(chips.GENERATIONS[chip]) if chip else detect.detect("cpu")
    return load_plan.prepare(EngineOptions(model=str(model), **options), hardware)


def load(model, **options):
    return load_with_notices(model, **options)[0]


def load_with_notices(model, **options):
    """The model, and what the engine says about its files."""
    prepared, events = prepare(model, **options), []
    weights.require_loadable(prepared)
    weights.download(prepared, lambda _: None)
    load_tokenizer(prepared)
    loaded = weights.load_model(prepared, backends.cpu(), events.append)
    before = preflight.notices(prepared.source, prepared.adapter, prepared.config, prepared.options.trust_remote_code)
    return loaded, [*before, *prepared.adapter_notices(), *(one.text for one in events if isinstance(one, Notice))]
