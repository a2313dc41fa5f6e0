"""The other side of `tpuchat bench`: the TPU guide's recipe, which is plain generate() over a static cache.

It reads a Trial from each line of stdin, and answers each with a line of Speed.
"""

import os
import sys
import time
from typing import Any

import msgspec
import torch
from transformers import AutoModelForCausalLM

from tpuchat import libtpu_env, reservation
from tpuchat.catalog.locate import locate
from tpuchat.protocol.records import Setup, Speed, Trial

_BANDWIDTH_BYTES = 512 * 1024**2  # Beyond any CPU's cache.


class _Clock:
    """A streamer. generate() hands it the prompt, and then each token once that has reached the host."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, _: object) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def run_trial(model: Any, trial: Trial, context: int) -> Speed:
    ids, clock = torch.tensor([trial.ids]), _Clock()
    model.generate(
        input_ids=ids.to(model.device),
        attention_mask=torch.ones_like(ids).to(model.device),
        cache_implementation="static",
        max_cache_len=context,
        max_new_tokens=trial.new_tokens,
        min_new_tokens=trial.new_tokens,
        do_sample=False,
        streamer=clock,
    )
    began, first, *_, last = clock.moments
    return Speed(len(trial.ids) / (first - began), (trial.new_tokens - 1) / (last - first), host_bandwidth(model))


def host_bandwidth(model: Any) -> float | None:
    """Bytes a second that these threads can read. A chip's is known from its data sheet."""
    if model.device.type != "cpu":
        return None
    block, seconds = torch.ones(_BANDWIDTH_BYTES // 4), []
    for _ in range(3):
        started = time.perf_counter()
        block.sum()
        seconds.append(time.perf_counter() - started)
    return _BANDWIDTH_BYTES / min(seconds)


def main() -> None:
    setup = msgspec.json.decode(sys.argv.pop(), type=Setup)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Libraries print too.
    if setup.device == "tpu":
        libtpu_env.set_visible_chips(reservation.reserve(1, on_wait=print))
        libtpu_env.configure_single_chip()
        if setup.dtype == "float32":  # The same precision as the engine's.
            torch.set_float32_matmul_precision("highest")
    source = locate(setup.model, setup.revision)
    in_file = {"gguf_file": source.gguf} if source.gguf else {}
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=setup.dtype, device_map=setup.device, **in_file)
    for line in sys.stdin:
        answers.write(
            msgspec.json.encode(run_trial(model, msgspec.json.decode(line, type=Trial), setup.context)) + b"\n"
        )


if __name__ == "__main__":
    main()
