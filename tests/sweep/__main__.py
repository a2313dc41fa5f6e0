"""Run the sweep, and print a line for each model type and then the totals. It exits with 1 if it finds a fault."""

import argparse
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

os.environ.update(TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1")
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

import msgspec
import torch
import transformers

from tests import tpu_sim
from tests.support import tiny
from tests.sweep import architectures
from tests.sweep.passes import FAULTS, PASSES, Result, run
from tpuchat.engine.distributed.control_group import STORE_VARIABLE
from tpuchat.errors import summarize

_SECONDS_A_MODEL = 600
_SIMULATOR_BUILD = "TPU_SIM_BUILD"  # The folder of the built simulator. The tests have one already.
_DIED = Result("crash", "It died or hung.")
_FORK = multiprocessing.get_context("fork")  # A child starts clean, and does not pay for the imports again.


def in_children(work, count=1):
    """Run `work` in `count` processes, as the ranks of a group if there are several. Returns the first one's result."""
    receiver, sender = _FORK.Pipe(duplex=False)

    def child(rank, store):
        if count > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), **{STORE_VARIABLE: store})
        result = work()
        if rank == 0:
            sender.send(result)
        os._exit(0)

    with tempfile.TemporaryDirectory() as scratch:
        children = [_FORK.Process(target=child, args=(rank, f"{scratch}/store")) for rank in range(count)]
        for process in children:
            process.start()
        wait([receiver, children[0].sentinel], _SECONDS_A_MODEL)
        for process in children:
            process.kill()
            process.join()
    return receiver.recv() if receiver.poll() else None


def run_pass(folder, name):
    which = PASSES[name]

    def attempt():
        try:
            return run(folder, which)
        except Exception as error:
            traceback.print_exc()
            return Result("crash", summarize(error, 200))

    if which.device == "tpu":
        return on_the_simulator(folder, name)
    return attempt() if which.ranks == 1 else in_children(attempt, which.ranks) or _DIED


def on_the_simulator(folder, name):
    """torch_tpu refuses to run in a forked process, so this starts a new one."""
    with tempfile.TemporaryDirectory() as scratch:
        result, ranks = Path(scratch, "result"), PASSES[name].ranks
        torchrun = ["-m", "tests.support.under_torchrun", "tpu", str(ranks)] if ranks > 1 else []
        command = [sys.executable, "-X", "faulthandler", *torchrun, "-m", "tests.sweep.passes", folder, name, result]
        simulator = tpu_sim.Simulator(Path(os.environ[_SIMULATOR_BUILD]), Path(scratch), threads=40)
        limited = ["timeout", "--signal=ABRT", str(_SECONDS_A_MODEL // 2), *command]
        own_home = {"TPUCHAT_HOME": scratch}  # A group cannot meet in a file that an earlier one has used.
        subprocess.run(limited, env=os.environ | simulator.environment | own_home, check=False)
        return msgspec.json.decode(result.read_bytes(), type=Result) if result.exists() else _DIED


def sweep_one(model_type, pass_names):
    def run_passes():
        if not architectures.save(model_type, folder):
            return dict.fromkeys(pass_names, Result("no model"))
        return {name: run_pass(folder, name) for name in pass_names}

    with tempfile.TemporaryDirectory() as folder:
        return in_children(run_passes) or dict.fromkeys(pass_names, _DIED)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, or `current` for the families of today (default: all)")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=["cpu", "padded", "bfloat16", "2-ranks"])
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if any(PASSES[name].device == "tpu" for name in arguments.passes) and _SIMULATOR_BUILD not in os.environ:
        build_folder = tempfile.TemporaryDirectory()
        os.environ[_SIMULATOR_BUILD] = str(tpu_sim.build(Path(build_folder.name)))
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # Whatever is imported on first use is then there for every child.
        run(tiny.save(folder, "qwen3_moe"), PASSES["cpu"])
    gc.freeze()  # Or each child's collector would touch, and so copy, all of this process's memory.

    results = {}
    for model_type in architectures.CURRENT if arguments.types == ["current"] else arguments.types or architectures.ALL:
        started = time.monotonic()
        results[model_type] = row = sweep_one(model_type, arguments.passes)
        details = dict.fromkeys(result.detail for result in row.values() if result.detail)
        print(
            f"{model_type:26}",
            f"{time.monotonic() - started:3.0f} s ",
            *(f"{result.outcome:10}" for result in row.values()),
            *details,
            flush=True,
        )
    for name in arguments.passes:
        outcomes = Counter(row[name].outcome for row in results.values())
        compared = sum(row[name].logits_were_compared for row in results.values())
        print(f"{name}: {dict(outcomes.most_common())}; the logits of {compared} were compared")
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.encode(results))
    sys.exit(any(result.outcome in FAULTS for row in results.values() for result in row.values()))


main()
