"""The engine's way from a name to a model, in this process."""

from tests.support import backends
from tpuchat import chips
from tpuchat.engine.backends import detect
from tpuchat.engine.loading import load_plan, weights
from tpuchat.engine.loading.tokenizer import load_tokenizer
from tpuchat.protocol.options import EngineOptions


def prepare(model, chip=None, **options):
    hardware = detect.hypothetical(chips.GENERATIONS[chip]) if chip else detect.detect("cpu")
    return load_plan.prepare(EngineOptions(model=str(model), **options), hardware)


def load(model, **options):
    prepared = prepare(model, **options)
    weights.require_loadable(prepared)
    weights.download(prepared, lambda _: None)
    load_tokenizer(prepared)
    return weights.load_model(prepared, backends.cpu(), lambda _: None)
