"""A tiny model of any type: the twin of its default config, once that has been made a valid one."""

from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.support import tiny
from tpuchat.engine.loading import timm_towers
from tpuchat.engine.runtime import twin

ALL = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
CURRENT = """
    llama llama4 gemma3 gemma3n gemma4 gpt_oss qwen3 qwen3_moe qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe qwen4
    deepseek_v3 deepseek_v32 deepseek_v4 glm4 glm4_moe glm_moe_dsa glm5_next mistral3 mistral4 mistral_large4 phi3
    nemotron_h falcon_h1 granitemoehybrid jamba lfm2 kimi_linear minimax_m2 olmo3
""".split()  # noqa: SIM905


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


def _alternating(*kinds):
    return {"num_hidden_layers": 2 * len(kinds), "layer_types": [*kinds, *kinds]}


# What a default config lacks or gets wrong, by the type of the config or sub-config.
_REPAIRS = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4, "decoder_layers": 4, "max_position_embeddings": 256},
    "chameleon": {"vocabulary_map": {"<image>": 6}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _mrope(22, 22, 20)["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "d_model": 128,
        "ffn_config": {"hidden_size": 128},
    },
    "deepseek_ocr2_text": {
        "num_experts_per_tok": 2,
        "num_hidden_layers": 2,
        "mlp_layer_types": ["dense", "sparse"],
        "moe_intermediate_size": 896,
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "moe_intermediate_size": 1408},
    # Through its 36 looped layers, a tiny random model amplifies rounding until no two runs agree.
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 6, "<|extra_200|>": 5}},
    "emu3_vqgan": {"channel_multiplier": [1, 2]},
    "gemma4_text": {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
    "glm4v_text": _mrope(8, 12, 12, partial_rotary_factor=0.5),
    "glm4v_moe_text": _mrope(8, 12, 12, partial_rotary_factor=0.5) | {"head_dim": 128},
    "granitemoehybrid": _alternating("linear_attention", "full_attention"),
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2"},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hunyuan_vl_text": _mrope(4, 4, 4, 4) | {"head_dim": 32},
    "lfm2": _alternating("conv", "full_attention"),
    "lfm2_moe": _alternating("conv", "full_attention"),
    "longcat_flash": {"num_layers": 2},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 8},
    "ernie4_5_vl_moe_text": _mrope(22, 22, 20) | {"head_dim": 128},
    "glm_ocr_text": _mrope(8, 12, 12),
    "ovis2": {"hidden_size": 4096, "vocab_size": 151936},
    "perception_lm": {"vision_config": {"model_type": "timm_wrapper", "model_args": {"embed_dim": 32}}},
    "qwen2_vl_text": _mrope(16, 24, 24),
    "qwen2_5_vl_text": _mrope(16, 24, 24),
    "qwen2_5_omni_text": _mrope(16, 24, 24),
    "qwen2_5_omni_thinker": {"vision_start_token_id": 6},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 6},
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False},
    "step3p5": {"sliding_window": 8},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "xmod": {"default_language": "en_XX"},
}


def default_config(model_type):
    """The type's default config, which mostly has the sizes of a real model."""
    return _repaired(CONFIG_MAPPING[model_type])


def _repaired(config_class):
    repairs, default = dict(_REPAIRS.get(config_class.model_type, {})), config_class()
    for name, inner in vars(default).items():
        if isinstance(inner, PreTrainedConfig) and inner.model_type in _REPAIRS:
            repairs[name] = _repaired(type(inner))
    if hasattr(default, "is_decoder"):
        repairs["is_decoder"] = True
    return config_class(**repairs)


def auto_class(model_type):
    """The checkpoint of a model that can see holds its vision tower too."""
    timm_towers.register_stub_if_timm_is_missing()
    sees = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def tiny_model(config, ranks=1, seed=0):
    """The twin of a config, or None if generate() cannot run one on text alone."""

    def generate(model):
        return twin.generated_logits(model, twin.ordinary_ids(model, 2), [9])

    built = twin.build(config, auto_class(config.model_type).from_config, generate, ranks, seed)
    return built and built[0]


def save(model_type, folder):
    """Returns False if there is no tiny model of this type that generate() can run on text alone."""
    try:
        config = default_config(model_type)
    except Exception:
        return False
    if model := tiny_model(config, ranks=8, seed=2):
        model.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    return model is not None
