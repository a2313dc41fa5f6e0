"""The engine's way from a name to a model, in this process."""

import torch

from tpuchat import chips
from tpuchat.engine import device, loader, recipe
from tpuchat.protocol.options import EngineOptions


def prepare(model, chip=None, **options):
    hardware = device.hypothetical(chips.GENERATIONS[chip]) if chip else device.detect("cpu")
    return recipe.prepare(EngineOptions(model=str(model), **options), hardware)


def load(model, **options):
    prepared = prepare(model, **options)
    loader.require_loadable(prepared)
    loader.download(prepared, lambda _: None)
    loader.load_tokenizer(prepared)
    return loader.load_model(prepared, torch.device("cpu"), lambda _: None)
