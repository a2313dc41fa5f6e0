"""Judges transformers' report of the weights that did not match, which it only logs before it carries on."""

import math
import re
from typing import Any

from tpuchat.engine.loading import dequantize, hf_config
from tpuchat.engine.loading.state_dict import StateDict
from tpuchat.errors import BadInput
from tpuchat.text import plural, shape

Report = dict[str, Any]  # What from_pretrained returns with output_loading_info.

# Buffers that older versions saved, and the parts of a model that writing text never uses.
OLD_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq|_extra_state$|\.[kv]_scale$")
_NOT_FOR_TEXT = re.compile(r"(^|[._])(vision|visual|audio|multi_modal|mtp)[._]")
VALUE_HEAD = re.compile(r"(v_head|value_head|value_model)\.")
_BELONG_TOGETHER = "Check that config.json and the weights belong together."


def review(report: Report, model: str, state: StateDict, suspect_code: bool) -> list[str]:
    """Raise BadInput unless every weight of the model was filled, and return notices about those that were left over.

    `suspect_code` says that the model comes with code of its own, which was not run.
    """
    fix, unused = advice(report, suspect_code), unused_keys(report)
    _require_filled(report, model, unused, fix)
    require_no_ignored_scales(report, model, state)
    notices = []
    if others := [key for key in unused if not VALUE_HEAD.match(key)]:
        found = f"{model} has {plural(len(others), 'weight')} that its config has no place for, such as {others[0]}."
        notices.append(f"{found} Without them, the replies may not be those of the model that was trained. {fix}")
    if others != unused:
        notices.append(f"{model} has a value head from reinforcement learning, which writing text does not use.")
    return notices


def unused_keys(report: Report) -> list[str]:
    """Return the stored weights that the model has no place for, apart from those that do no harm."""
    return sorted(key for key in report["unexpected_keys"] if not (OLD_BUFFER.search(key) or _NOT_FOR_TEXT.search(key)))


def require_no_ignored_scales(report: Report, model: str, state: StateDict) -> None:
    scales = [key for key in unused_keys(report) if "scale" in key]
    if scales and any(map(dequantize.is_packed, state.values())):
        cause = f"{model} has quantized weights whose scales would be ignored, such as {scales[0]}."
        raise BadInput(cause, "Check that config.json has the quantization_config that they were saved with.")


def advice(report: Report, suspect_code: bool) -> str:
    """Return the likeliest fix for the weights that did not match."""
    shapes = [(saved, wanted) for _, saved, wanted in report["mismatched_keys"]]
    is_flat = any(math.prod(saved) == 0 or len(saved) == 1 < len(wanted) for saved, wanted in shapes)
    if is_flat or any(key.endswith("flat_param") for key in report["unexpected_keys"]):
        return (
            "They were saved by one rank of a sharded run. Gather them first: with FULL_STATE_DICT in FSDP, or with"
            " stage3_gather_16bit_weights_on_model_save or zero_to_fp32.py in DeepSpeed."
        )
    return f"It may need its own code. {hf_config.TRUST_IT}" if suspect_code else _BELONG_TOGETHER


def _require_filled(report: Report, model: str, unused: list[str], fix: str) -> None:
    """transformers fills a weight that is missing, or of another size, with random numbers."""
    mismatched = {name: (saved, wanted) for name, saved, wanted in report["mismatched_keys"]}
    unfilled = sorted({*report["missing_keys"], *mismatched})
    if not unfilled:
        return
    cause = f"{model} lacks {plural(len(unfilled), 'weight')} of the size its config asks for, such as {unfilled[0]}."
    if mismatched:
        name, (saved, wanted) = min(mismatched.items())
        cause += f" {name} is {shape(saved)} in the files, and {shape(wanted)} in the config."
    elif unused:
        cause += f" The files have other names, such as {unused[0]}."
    raise BadInput(cause, fix)
