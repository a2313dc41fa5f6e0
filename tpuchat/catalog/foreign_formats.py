"""Recognizes checkpoints that transformers cannot read by the names of their files, and names the converter."""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from tpuchat.errors import BadInput


class _Format(NamedTuple):
    name: str
    marker: str  # A regular expression for one of its files. The group `part` is the subfolder that holds the weights.
    fix: str  # It may use {folder} and {part}.


_FORMATS = (
    _Format(
        "a sharded FSDP checkpoint (DCP)",
        r"(?P<part>pytorch_model_fsdp_\d+)/.*\.distcp",
        "Merge it with: accelerate merge-weights {part} {folder}",
    ),
    _Format(
        "a Megatron checkpoint",
        r"latest_checkpointed_iteration\.txt|mp_rank_\d+(_\d+)?/model_optim_rng\.pt",
        "Export it to transformers' format with Megatron Bridge.",
    ),
    _Format(
        "a PyTorch distributed checkpoint (DCP)",
        r"((?P<part>(?!optim)[^/]+)/)?[^/]*\.distcp",
        "Convert it with: python -m torch.distributed.checkpoint.format_utils dcp_to_torch {part}"
        " {folder}/pytorch_model.bin",
    ),
    _Format(
        "a DeepSpeed ZeRO checkpoint",
        r"[^/]+/[^/]*mp_rank_\d+_model_states\.pt",
        "Convert it with the script that DeepSpeed saves beside it: python {folder}/zero_to_fp32.py {folder} {folder}",
    ),
    _Format(
        "one step of a DeepSpeed ZeRO checkpoint",
        r"[^/]*mp_rank_\d+_model_states\.pt",
        "Convert it with zero_to_fp32.py, which DeepSpeed saves in the folder above it.",
    ),
    _Format(
        "an Orbax checkpoint",
        r"(.*/)?(_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt)",
        "Export it to safetensors with the library that trained it. In MaxText, that is the to_huggingface script.",
    ),
    _Format(
        "a sharded checkpoint from verl",
        r"((?P<part>actor)/)?model_world_size_\d+_rank_\d+\.pt",
        "Merge it with: python -m verl.model_merger merge --backend fsdp --local_dir {part} --target_dir NEW_FOLDER",
    ),
    _Format(
        "a sharded checkpoint from PyTorch/XLA's FSDP",
        r"rank-?\d+-of-\d+.*\.(bin|pth)",
        "Merge it with torch_xla.distributed.fsdp.consolidate_sharded_ckpts, and name the result pytorch_model.bin.",
    ),
    _Format(
        "the FSDP shards of single ranks",
        r"pytorch_model_fsdp(_\d+)?_rank\d+\.bin",
        "Resume the run on the same number of ranks, and save it with the state dict type FULL_STATE_DICT.",
    ),
    _Format(
        "weights in Meta's or Mistral's own format",
        r"consolidated.*\.(pth|safetensors)",
        "Convert them with convert_llama_weights_to_hf.py or convert_mistral_weights_to_hf.py from transformers' repo.",
    ),
    _Format(
        "Flax or TensorFlow weights",
        r"flax_model.*\.msgpack|tf_model.*\.h5",
        "Load them in transformers 4 with from_flax=True or from_tf=True, and call save_pretrained.",
    ),
)


def refusal(model: str, files: Iterable[str], has_config: bool) -> BadInput | None:
    """Return the error for a model whose weights need converting, or None if its files are of no known format."""
    names = sorted(files)
    for known in _FORMATS:
        if match := next(filter(None, (re.fullmatch(known.marker, name) for name in names)), None):
            part = "/".join(filter(None, (model, match.groupdict().get("part"))))
            fix = known.fix.format(folder=shlex.quote(model), part=shlex.quote(part))
            if not has_config:
                fix = f"It will also need the config.json of the model that was trained. {fix}"
            return BadInput(f"{model} holds {known.name}, which transformers cannot read.", fix)
    return None
