"""Tiny random models, with a tokenizer of plain words so that any reply tokenizes back to itself."""

import random
from functools import cache

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

VOCABULARY = 250  # Divides among 2 ranks, but not 3 or 4.
SPECIALS = ["<pad>", "<end>", "<system>", "<user>", "<assistant>", "<unknown>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 16384,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": None,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 24,
}
KINDS = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "glm4": ("glm4", {"num_attention_heads": 8, "eos_token_id": []}),
    "gemma3": ("gemma3_text", WINDOW),
    "phi3": ("phi3", {"head_dim": 12}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}),
    "qwen3_5": ("qwen3_5_text", GATED_DELTA),
    "gpt2": ("gpt2", {"max_position_embeddings": 1024, "num_key_value_heads": None, "head_dim": None}),
    "dividing": ("llama", {"num_attention_heads": 12, "num_key_value_heads": 12}),
    "gemma2": ("gemma2", WINDOW),
    "gpt_oss": ("gpt_oss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
}
REQUIRED_KINDS = ["llama", "qwen3", "glm4", "gemma3", "phi3", "qwen3_moe", "qwen3_5", "gpt2"]


def config(kind, **changes):
    model_type, own = KINDS.get(kind, (kind, {}))
    settings = COMMON | own | changes
    optional = ("num_key_value_heads", "head_dim")
    return AutoConfig.for_model(model_type, **{k: v for k, v in settings.items() if v is not None or k not in optional})


def model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config(kind, **changes)).eval().requires_grad_(False)


def tokenizer(template=TEMPLATE):
    spellings = SPECIALS + [f"w{id}" for id in range(len(SPECIALS), VOCABULARY)]
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(spellings)}, unk_token="<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=SPECIALS[1:])
    made.chat_template = template
    return made


def save(folder, kind, template=TEMPLATE, dtype=torch.float32, **changes):
    model(kind, **changes).to(dtype).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def ids(count, seed=0):
    return random.Random(seed).choices(range(len(SPECIALS), VOCABULARY), k=count)


def words(count, seed=0):
    return " ".join(f"w{id}" for id in ids(count, seed))


@cache
def reference(name):
    """The plain fp32 model and its tokenizer."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(name)


def greedy(model, prompt, count, **options):
    """What plain generate() says."""
    prompt = torch.tensor([prompt])
    mask = torch.ones_like(prompt)
    output = model.generate(input_ids=prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)
    return output[0, prompt.shape[1] :].tolist()


def assert_greedy(reply, folder, count=None):
    """The reply is generate()'s, and is as long as was asked for. The tiny models have no EOS."""
    count = count or reply.sampling.max_new_tokens
    assert reply.token_ids == greedy(reference(folder)[0], reply.prompt_token_ids, count)


def save_adapter(folder, base, seed=0, **changes):
    """A LoRA that changes the model. Returns its folder and peft's own model."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    usual = {"r": 4, "target_modules": ["q_proj", "v_proj", "o_proj"], "init_lora_weights": False, "lora_alpha": 32}
    config = LoraConfig(**usual | changes)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    adapted.save_pretrained(folder)
    return str(folder), adapted


def logprobs(model, ids):
    """Of the token after `ids`."""
    return model(torch.tensor([ids])).logits[0, -1].detach().log_softmax(0)
