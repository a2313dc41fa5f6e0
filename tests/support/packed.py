"""Tiny checkpoints in FP8 and MXFP4, laid out as those of Qwen3, DeepSeek and gpt-oss are.

Each function returns the folder, and a plain model with the values that the packed weights stand for.
"""

import json
import math
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import tiny

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_fp8(folder, kind, block, **changes):
    def pack(name, weight):
        if not re.search(r"_proj(_with_mqa)?\.weight$", name):
            return None
        rows, columns = weight.shape
        scales = torch.rand(math.ceil(rows / block), math.ceil(columns / block)) + 0.5
        packed = weight.to(torch.float8_e4m3fn)
        by_element = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
        return {name: packed, f"{name}_scale_inv": scales}, packed.float() * by_element

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    return _repacked(tiny.save(folder, kind, **changes), pack, settings)


def save_mxfp4(folder):
    def pack(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -2, codes.shape[:-1])
        blocks = codes[..., 0::2] | codes[..., 1::2] << 4
        values = (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2).contiguous()
        return {f"{name}_blocks": blocks.to(torch.uint8), f"{name}_scales": (exponents + 127).to(torch.uint8)}, values

    # Half of 96 is one and a half blocks, so two ranks cut a block in the middle.
    return _repacked(
        tiny.save(folder, "gpt_oss", hidden_size=64, intermediate_size=96), pack, {"quant_method": "mxfp4"}
    )


def _repacked(folder, pack, settings):
    weights_file, config_file = Path(folder, "model.safetensors"), Path(folder, "config.json")
    packed, plain = {}, {}
    for name, weight in load_file(weights_file, backend="pread").items():
        stored, plain[name] = pack(name, weight) or ({name: weight}, weight)
        packed |= stored
    save_file(plain, weights_file)
    reference = AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True)
    save_file(packed, weights_file)
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"quantization_config": settings}))
    return folder, reference
