"""llama.cpp as a baseline for tpuchat.bench.timing: the same weights in BF16 or Q8_0, the same threads, no sampling."""

import sys
import tempfile
import time
from pathlib import Path

import llama_cpp
import msgspec
import numpy as np
import torch

from benchmarks import as_gguf
from tpuchat.catalog.locate import locate
from tpuchat.protocol.records import Setup, Speed, Trial


def run_trial(model: llama_cpp.Llama, trial: Trial) -> Speed:
    def best() -> int:
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).argmax())

    model.reset()
    began = time.perf_counter()
    model.eval(trial.ids)
    token, first = best(), time.perf_counter()
    for _ in range(trial.new_tokens - 1):
        model.eval([token])
        token = best()
    return Speed(len(trial.ids) / (first - began), (trial.new_tokens - 1) / (time.perf_counter() - first))


def main() -> None:
    setup, threads = msgspec.json.decode(sys.argv[1], type=Setup), torch.get_num_threads()
    kind = "Q8_0" if setup.quantize else "BF16"
    with tempfile.TemporaryDirectory() as folder:
        file = as_gguf.convert(locate(setup.model).folder, Path(folder, "model.gguf"), kind)
        model = llama_cpp.Llama(
            str(file), n_ctx=setup.context, n_threads=threads, n_threads_batch=threads, verbose=False
        )
    for line in sys.stdin:
        print(msgspec.json.encode(run_trial(model, msgspec.json.decode(line, type=Trial))).decode(), flush=True)


if __name__ == "__main__":
    main()
