"""Run as a script: FOLDER MODEL CONTEXT all|decode. Writes the engine's own programs as StableHLO, with no weights."""

import copy
import os
import sys
from pathlib import Path

import torch
from torch_tpu._internal import execution_mode
from torch_tpu._internal.compile import tpu_torch_compile
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, masking_utils

from tpuchat.engine.backends.base import POLICIES
from tpuchat.engine.generation.sampling import choose_on_chip
from tpuchat.engine.runtime.kv_cache import ChatCache, empty_layers
from tpuchat.engine.runtime.model_runner import StaticDecoder


class Program:
    """Tensors that are only shapes go in, and what is computed from them is written out."""

    def __init__(self):
        self.arguments = []

    def argument(self, shape, dtype):
        self.arguments.append(tpu_torch_compile.placeholder(list(shape), dtype))
        return self.arguments[-1].clone()

    def like(self, tensor):
        return self.argument(tensor.shape, tensor.dtype)

    def write(self, path, results):
        path.write_text(tpu_torch_compile.serialize_mlir_text(tpu_torch_compile.build_mlir(results, self.arguments)))


def weightless_decoder(config, context):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16).eval()
        example = DynamicCache(config=config)
        model(input_ids=torch.zeros((1, 1), dtype=torch.long), cache=example, use_cache=True)
        cache = ChatCache(empty_layers(config, context), example, torch.device("meta"))
    return model, StaticDecoder(model, cache, POLICIES["tpu"], context)


def lower_step(config, context, shape, path):
    (model, decoder), program = weightless_decoder(config, context), Program()
    packed = program.argument([2 + shape.tokens], torch.long)
    stand_ins = {tensor: program.like(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: stand_ins[tensor] for name, tensor in table.items() if tensor is not None})
    layers = decoder.cache.for_model.layers
    for layer in layers:
        layer.keys, layer.values, layer.device = program.like(layer.keys), program.like(layer.values), packed.device
        layer.cumulative_length = program.like(layer.cumulative_length)
    decoder.cache.offsets = [layer.cumulative_length for layer in layers]
    logits = decoder.step(packed, shape.span, shape.kind == "verify")
    program.write(path, [*logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))])


def lower_sampler(vocabulary, path):
    program = Program()
    shapes = (([vocabulary], torch.float32), ([vocabulary], torch.bool), ([6], torch.float32))
    program.write(path, list(choose_on_chip(*(program.argument(*shape) for shape in shapes))))


def main(folder, model, context, which):
    torch.set_grad_enabled(False)
    masking_utils._ignore_causal_mask_sdpa = lambda *_, **__: False  # As under Dynamo: it would read a tensor.
    config, context = AutoConfig.from_pretrained(model), int(context)
    shapes = weightless_decoder(config, context)[1].shapes()
    with execution_mode.set_eager_mode(execution_mode.EagerMode._INTERNAL_COMPILE_FX_GRAPH):
        for shape in shapes if which == "all" else shapes[1:2]:
            lower_step(config, context, shape, Path(folder, f"{shape.kind}-{shape.tokens}-{shape.span}.mlir"))
        if which == "all":
            lower_sampler(config.vocab_size, Path(folder, "sample.mlir"))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
