"""python -m benchmarks.endpoint_speed [MODEL]: streaming through the endpoint to the `openai` package, against `ask`.

Both use one engine, in turns. Each clock runs from the first to the last text that reaches this process.
"""

import asyncio
import sys
import time
from typing import Any

from openai import OpenAI

from benchmarks.ask_speed import assert_ask_writes_every_token, tokens_per_second_through_ask
from benchmarks.common import SMOL, fresh_home, report
from benchmarks.serving import serving

PROMPT, TOKENS, ROUNDS = "The history of the Rhine begins", 200, 15
LONG_LIST = {"type": "array", "items": {"type": "string"}, "minItems": TOKENS}


def tokens_per_second_through_endpoint(client: OpenAI, **fields: Any) -> float:
    request = {"model": "default", "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}
    arrivals, usage = [], None
    for chunk in client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}, extra_body=fields
    ):
        usage = chunk.usage
        if chunk.choices and chunk.choices[0].text:
            arrivals.append(time.perf_counter())
    assert usage
    assert usage.completion_tokens == TOKENS
    return (TOKENS - 1) / (arrivals[-1] - arrivals[0])


def main(model: str) -> None:
    with serving(model, "--compile=always", "--drafting=off") as (url, _), OpenAI(base_url=url) as client:
        assert_ask_writes_every_token(model, PROMPT)
        with_schema = {"type": "json_schema", "json_schema": {"schema": LONG_LIST}}
        through_ask, plain, held = [], [], []
        for _ in range(ROUNDS):
            through_ask.append(asyncio.run(tokens_per_second_through_ask(model, PROMPT, TOKENS)))
            plain.append(tokens_per_second_through_endpoint(client))
            held.append(tokens_per_second_through_endpoint(client, response_format=with_schema))
        report("streaming through the endpoint, against ask", plain, through_ask)
        report("with a JSON schema, against none", held, plain)


if __name__ == "__main__":
    with fresh_home():
        main(sys.argv[1] if sys.argv[1:] else SMOL)
