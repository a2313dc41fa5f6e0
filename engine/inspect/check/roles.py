"""Tells from a tensor's stored name what part it plays, since what is normal for a norm is not for a matrix."""

import re

from tpuchat.engine.loading.load_report import OLD_BUFFER

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|(word_|tok_)?embeddings?|token_embd)\.weight$")
OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
NORM = re.compile(r"(norm|(^|[._])ln)[^.]*\.weight$")
BIAS = re.compile(r"bias[^.]*$")
LORA_UP = re.compile(r"\.lora_(B|embedding_A)\b")  # The factor that starts at zero.
SCALE = re.compile(r"scale|absmax|\.SCB$")
QUANTIZER_TABLE = re.compile(r"quant_(map|state)|zero|g_idx")
NOT_LEARNED = re.compile(rf"{OLD_BUFFER.pattern}|_(min|max)$|mask$")  # A mask or a bound may well be infinite.
