"""What a quantized checkpoint is, and whether transformers can run it here, found out before it is downloaded."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from tpuchat.catalog import tensors, weight_files
from tpuchat.catalog.source import Source
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.loading import dequantize
from tpuchat.errors import summarize
from tpuchat.protocol.records import Problem

_UNQUANTIZED = "Give the unquantized model instead."
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "mxfp4": "MXFP4", "aqlm": "AQLM", "hqq": "HQQ"}


@dataclass(frozen=True)
class Quantized:
    scheme: str
    stored_bytes: int
    expands: bool = False  # It is turned into plain weights as it loads.
    by_tensor: bool = False  # Each rank can expand it for itself, one tensor at a time.
    compiles: bool = True
    obstacle: Problem | None = None


def scheme_of(source: Source, config: Any) -> str | None:
    if source.gguf:
        sizes = Counter[str]()
        for tensor in tensors.read_all(source):
            sizes[tensor.dtype] += tensor.bytes
        return f"GGUF {sizes.most_common(1)[0][0]}"
    if not (settings := settings_of(config)):
        return None
    in_bits = next((bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit")), None)
    method = str(settings.get("quant_method") or ("bitsandbytes" if in_bits else "an unnamed scheme"))
    bits = in_bits or settings.get("bits")
    return _NAMES.get(method, method) + (f" {bits}-bit" if bits else "")


def examine(source: Source, config: Any, backend: Backend, in_group: bool) -> Quantized | None:
    """Describe a quantized checkpoint, with what stops it from running here, if anything does."""
    if not (scheme := scheme_of(source, config)):
        return None
    sizes = (
        (one.bytes for one in tensors.read_all(source))
        if source.has_headers
        else map(source.size, weight_files.chosen(source))
    )
    stored = sum(sizes)
    if source.gguf:
        return Quantized(scheme, stored, expands=True)
    by_tensor = settings_of(config).get("quant_method") in dequantize.METHODS
    if by_tensor and (in_group or not backend.runs_quantized):
        return Quantized(scheme, stored, expands=True, by_tensor=True)

    def blocked(why: str, fix: str) -> Quantized:
        problem = Problem(f"{source.name} is quantized with {scheme}, {why}", fix, bad_input=True)
        return Quantized(scheme, stored, obstacle=problem)

    # Such a backend still runs a checkpoint that transformers expands, and asking about the CPU shows whether it does.
    no_kernels = None if backend.runs_quantized else blocked(f"which a {backend.name} cannot run yet.", _UNQUANTIZED)
    device = "cpu" if no_kernels else backend.device_type
    try:
        settings = copy.deepcopy(settings_of(config))
        if not AutoHfQuantizer.supports_quant_method(settings):  # It would load the packed bytes as plain weights.
            return blocked("which transformers does not know.", _UNQUANTIZED)
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except ImportError as error:
        return no_kernels or blocked("which needs a package that is missing.", summarize(error))
    except Exception as error:  # Each quantizer objects in its own way.
        return no_kernels or blocked(f"which cannot run on this {device}: {summarize(error)}", _UNQUANTIZED)
    if getattr(quantizer.quantization_config, "dequantize", False):
        return Quantized(scheme, stored, expands=True, by_tensor=by_tensor)
    return no_kernels or Quantized(scheme, stored, compiles=quantizer.is_compileable)


def settings_of(config: Any) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return dict(found) if isinstance(found, dict) else {}
