"""Shrinking any model's config, as a dict, by the names that transformers' configs give to their sizes.

A name that is missing here only leaves the twin larger than it need be.
"""

import math
from fractions import Fraction
from typing import Any

Settings = dict[str, Any]
RESERVED_IDS = 7  # The ids of special tokens are folded into this many.


def _names(text: str) -> list[str]:
    return text.split()


def _by_name(table: dict[int, str]) -> dict[str, int]:
    return {name: limit for limit, names in table.items() for name in names.split()}


# The most that each size may be. Ranks split those of the first table, so they stay as divisible as they were.
_SPLIT_LIMITS = _by_name(
    {
        256: """vocab_size vocab_size_per_layer_input decoder_vocab_size ngram_vocab_size_base
            output_vocab_size audio_vocab_size""",
        64: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size ffn_dim
            d_ff dff dim_ff d_inner mlp_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size feed_forward_size
            mlp_only_intermediate_size projection_intermediate_size prefix_dense_intermediate_size
            moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size shared_expert_intermediate_size
            shared_experts_intermediate_size share_expert_dim moe_shared_expert_intermediate_size""",
    }
)
_LIMITS = _SPLIT_LIMITS | _by_name(
    {
        256: "unpadded_vocab_size",
        192: "audio_token_offset",
        128: "image_token_offset",
        64: "codebook_size",  # Apertus 1.5 then has image tokens at ids 128 to 191, and audio tokens above them.
        32: "q_lora_rank o_lora_rank hc_lowrank kv_lora_rank moe_latent_size hidden_size_per_layer_input base_channels",
        16: "index_topk indexer_budget chunk_size mamba_chunk_size floor_scale",
        8: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size compress_rates
            num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
            state_size ssm_state_size mamba_d_state""",
        4: "linear_num_heads linear_num_value_heads",  # No plan splits linear attention by its heads.
        2: """num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts n_group num_expert_group
            linear_num_key_heads hc_sinkhorn_iters""",
        1: "topk_group",
        0: "vision_feature_layer",
    }
)
_WIDTHS = _names("hidden_size d_model n_embd embed_dim emb_dim")
_DEPTHS = _names("num_hidden_layers num_layers n_layers n_layer decoder_layers encoder_layers layers depth")
_HEADS = _names(
    "num_attention_heads num_heads n_heads n_head attention_heads decoder_attention_heads encoder_attention_heads"
)
_HEAD_SIZES = _names(
    """head_dim global_head_dim swa_head_dim qk_head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim swa_v_head_dim
    index_head_dim indexer_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim"""
)
_PARTS_OF_WIDTH = _names(
    """rotary_dim attention_hidden_size attention_head_dim kv_channels embedding_dim lru_width d_head mamba_d_head
    mamba_headdim mamba_d_ssm adapter_in_dim adapter_input_size codebook_dim"""
)
_LISTS_OF_LAYERS = _names("index_layers attn_layer_indices full_attn_idxs cross_attention_layers moe_layers")


def shrunk(settings: Settings, ranks: int, narrow: bool) -> Settings:
    """Limit the vocabulary, the inner sizes, the experts and the windows, and if `narrow`, the hidden size too."""
    small = {}
    for name, value in settings.items():
        if name in ("quantization_config", "distributed_config", "dtype"):
            continue
        is_config = isinstance(value, dict) and name not in _LIMITS
        small[name] = shrunk(value, ranks, narrow) if is_config else _limited(str(name), value, ranks)
        if is_config and str(name).startswith(("vision", "audio")):  # Text never runs through these towers.
            small[name] = truncated(small[name], 1)
    if not narrow:
        return small
    if (text := settings.get("text_config")) and (width := _first_number(text, _WIDTHS)):
        return _relinked(small, text[width], small["text_config"][width])
    return small | _narrower(small)


def truncated(settings: Settings, count: int, depth: int | None = None) -> Settings:
    """Keep only the first `count` of `depth` layers. Each list with an entry for each layer is cut too."""
    name = _first_number(settings, _DEPTHS)
    depth = depth or settings.get(name or "", count)
    kept: Settings = {
        key: one[:count] if isinstance(one, list) and len(one) == depth else one for key, one in settings.items()
    }
    if name:
        kept[name] = count
    for key in _LISTS_OF_LAYERS:
        if isinstance(settings.get(key), list):
            kept[key] = [index for index in settings[key] if index < count]
    if kept.get("num_kv_shared_layers"):
        kept["num_kv_shared_layers"] = count // 2
    if by_layer := kept.get("per_layer_config"):
        kept["per_layer_config"] = {index: own for index, own in by_layer.items() if int(index) < count}
    return kept


def _limited(name: str, value: Any, ranks: int) -> Any:
    if isinstance(value, list | tuple):
        return [_limited(name, one, ranks) for one in value]
    if isinstance(value, dict):
        return {key: _limited(name, one, ranks) for key, one in value.items()}
    if type(value) is not int:
        return value
    if name.endswith(("_token_id", "_token_index")):
        return min(value, RESERVED_IDS - 1)
    if name in _SPLIT_LIMITS:  # Kernels for experts need shards in multiples of 8.
        return min(value, _round_up(_LIMITS[name], 8 * ranks) + value % ranks)
    return min(value, _LIMITS.get(name, value))


def _narrower(settings: Settings) -> Settings:
    """The settings that shrink the hidden size and the size of each head. The heads keep their number."""
    if (name := _first_number(settings, _WIDTHS)) is None:
        return {}
    heads = settings.get(_first_number(settings, _HEADS) or "", 1)
    head_sizes = {key: size for key, size in settings.items() if key in _HEAD_SIZES and type(size) is int and size}
    is_stated = bool(head_sizes.keys() & {"head_dim", "v_head_dim"})  # Otherwise it is the hidden size over the heads.
    width = min(settings[name], _round_up(64, heads * (2 if is_stated else 16)))
    width_ratio = Fraction(width, settings[name])
    head_ratio = Fraction(1, 4) if all(size % 32 == 0 for size in head_sizes.values()) else Fraction(1)

    changes: Settings = {name: width} | {key: int(size * head_ratio) for key, size in head_sizes.items()}
    changes |= {key: int(settings[key] * width_ratio) for key in _PARTS_OF_WIDTH if type(settings.get(key)) is int}
    if is_stated and settings.get("rotary_dim"):
        changes["rotary_dim"] = int(settings["rotary_dim"] * head_ratio)
    if "expand" in settings and "num_heads" in settings:  # Mamba 2's heads add up to a multiple of the hidden size.
        changes["head_dim"] = int(settings["head_dim"] * width_ratio)
    if by_layer := settings.get("per_layer_config"):
        changes["per_layer_config"] = {
            index: {key: int(one * head_ratio) if key in _HEAD_SIZES else one for key, one in own.items()}
            for index, own in by_layer.items()
        }
    if rope := settings.get("rope_parameters"):
        changes["rope_parameters"] = _scaled_rope(rope, head_ratio if is_stated else width_ratio)
    return changes


def _scaled_rope(rope: Settings, ratio: Fraction) -> Settings:
    """Fit the lists that describe a head's frequencies to a smaller head."""
    scaled = {key: _scaled_rope(one, ratio) if isinstance(one, dict) else one for key, one in rope.items()}
    if sections := rope.get("mrope_section"):
        total = int(sum(sections) * ratio)
        even = [math.ceil(total / len(sections))] * (len(sections) - 1)
        scaled["mrope_section"] = [*even, total - sum(even)]
    for key in rope.keys() & {"short_factor", "long_factor"}:
        scaled[key] = rope[key][: int(len(rope[key]) * ratio)]
    return scaled


def _relinked(settings: Settings, old_width: int, new_width: int) -> Settings:
    """A vision or audio tower names the text model's hidden size as that of its own output."""
    relinked = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name != "text_config":
            value = _relinked(value, old_width, new_width)
        relinked[name] = new_width if value == old_width and str(name).endswith(("_size", "_dim")) else value
    return relinked


def _first_number(settings: Settings, names: list[str]) -> str | None:
    return next((name for name in names if type(settings.get(name)) is int and settings[name] > 0), None)


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
