"""Run as a script, with a model's name and a folder: save that random model, and what the CPU expects of it."""

import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from tpuchat.bench.baseline import host_bandwidth
from tpuchat.selftest.models import CONFIGS, REFERENCE_FILE, GreedyReply, Reference, word

_PROMPT_LENGTHS = (5, 45, 600)  # Together they use every size of prefill chunk.
_REPLY_TOKENS = 12
_ALTERNATIVES = 5


def save(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(**CONFIGS[name], bos_token_id=None, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word(index): index for index in range(config.vocab_size)}, word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    if name == "tiny":
        reference = Reference(replies=[_greedy_reply(model, length) for length in _PROMPT_LENGTHS])
    else:
        reference = Reference(host_bytes_per_second=host_bandwidth(model))
    (folder / REFERENCE_FILE).write_bytes(msgspec.json.encode(reference))


def _greedy_reply(model: Any, prompt_length: int) -> GreedyReply:
    prompt = torch.randint(model.config.vocab_size, (1, prompt_length))
    generated = model.generate(
        prompt, do_sample=False, max_new_tokens=_REPLY_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    likeliest = (logits[0].log_softmax(-1).topk(_ALTERNATIVES) for logits in generated.logits)
    steps = [dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) for top in likeliest]
    return GreedyReply(prompt[0].tolist(), steps)


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]))
