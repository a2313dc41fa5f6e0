"""A real model that follows a script, since no model that is small enough for CI calls tools.

It is a Llama whose layers add nothing, so that its next token depends only on the last one. Each phrase of the script
is one token, and the chat template ends a prompt with the cue for what should come next.
"""

import math
from itertools import pairwise

import torch

from tests.support import prompts, tiny

THOUGHT, ANSWER = "I need the weather.", "It is sunny."
_CALL = ["<tool_call>", '\n{"name": "get_weather", ', '"arguments": {"city": "Paris"}}\n', "</tool_call>"]
SCRIPTS = [
    ["<asked>", "<think>", THOUGHT, "</think>", *_CALL, "<|im_end|>"],
    ["<told>", ANSWER, "<|im_end|>"],
]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif messages[-1].role == 'tool' %}<told>"
    "{% else %}<asked>{% endif %}{% endif %}"
)


def tokenizer():
    made = prompts.bytewise(TEMPLATE, eos_token="<|im_end|>")
    made.add_tokens([phrase for script in SCRIPTS for phrase in script if phrase != "<|im_end|>"])
    return made


def save(folder):
    made = tokenizer()
    size = math.ceil(len(made) / 32) * 32  # Real output layers also have rows to spare.
    model = tiny.model("llama", vocab_size=size, hidden_size=size, num_hidden_layers=1, pad_token_id=None)
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    for silenced in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        silenced.weight.zero_()
    model.lm_head.weight.mul_(0.01)
    for script in SCRIPTS:
        for last, following in pairwise(made.convert_tokens_to_ids(script)):
            model.lm_head.weight[following, last] = 2
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)
