"""python -m benchmarks.host_time [OTHER_CHECKOUT]: the CPU time of the engine's main thread for each token.

It runs `tpuchat ask` on the TPU simulator, with a model that is tiny but has Qwen3-0.6B's 28 layers, since a launch
costs the host by its number of tensors. libtpu's own cost for a launch is not in it.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.common import report
from tests import tpu_sim

ROUNDS = 7
FEW_TOKENS, MANY_TOKENS = 20, 420
FLAGS = ["--keep", "--compile=always", "--context=512", "--temperature=0.6", "--top-k=20", "--top-p=0.95"]


class Engine:
    """The engine of one checkout, with a home of its own."""

    def __init__(self, checkout: Path, simulator: tpu_sim.Simulator, model: str) -> None:
        self._model = model
        self._environment = (
            os.environ | simulator.environment | {"TPUCHAT_HOME": tempfile.mkdtemp(dir=simulator.folder)}
        )
        self._environment["PYTHONPATH"] = os.pathsep.join([str(checkout), self._environment["PYTHONPATH"]])
        del self._environment["TPU_SIM_TRACE"]  # Writing the trace would be counted.

    def run(self, *arguments: str) -> Any:
        command = [sys.executable, "-P", "-m", "tpuchat", *arguments]
        done = subprocess.run(command, env=self._environment, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return json.loads(done.stdout) if "--json" in arguments else None

    def ask(self, tokens: int) -> None:
        reply = self.run("ask", "w9", "-m", self._model, *FLAGS, f"--max-new-tokens={tokens}", "--json")
        assert (len(reply["token_ids"]), reply["device"]) == (tokens, "tpu")

    def milliseconds_a_token(self) -> float:
        """The difference between a long reply and a short one, which leaves out what each reply costs once."""
        pid, readings = self.run("engine", "status", "--json")["pids"][0], []
        for tokens in (FEW_TOKENS, FEW_TOKENS, MANY_TOKENS):
            self.ask(tokens)
            readings.append(int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e6)
        short, long = readings[1] - readings[0], readings[2] - readings[1]
        return (long - short) / (MANY_TOKENS - FEW_TOKENS)


def main(other_checkouts: list[str]) -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from tests.support import tiny

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        simulator = tpu_sim.Simulator(tpu_sim.build(Path(folder)), Path(folder))
        model = tiny.save(Path(folder, "model"), "qwen3", num_hidden_layers=28)
        checkouts = [Path(__file__).parents[1], *map(Path, other_checkouts)]
        engines = [Engine(checkout.resolve(), simulator, model) for checkout in checkouts]
        for engine in engines:
            stack.callback(engine.run, "cache", "clear")  # Part of it is in /dev/shm.
            stack.callback(engine.run, "engine", "stop")
            engine.ask(FEW_TOKENS)
        ours, *others = zip(
            *([engine.milliseconds_a_token() for engine in engines] for _ in range(ROUNDS)), strict=True
        )
    print(f"ms of the main thread's CPU for a token: {statistics.median(ours):.2f}")
    for checkout, theirs in zip(other_checkouts, others, strict=True):
        report(f"against {checkout}", ours, theirs)


if __name__ == "__main__":
    main(sys.argv[1:])
