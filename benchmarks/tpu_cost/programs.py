"""Getting the engine's programs from torch_tpu, and having the real libtpu compile them for a chip."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from tests import tpu_sim

_ROOT = Path(__file__).parents[2]
# libtpu starts with these although there is no chip. Without the first, it would ask the cloud's metadata server.
_LIBTPU_SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


class Request(msgspec.Struct, frozen=True):
    """One program to capture."""

    model: str  # A folder with a config.json, or a Hub id.
    context: int
    span: int
    tokens: int = 1  # More than one makes it a prefill.
    path: Literal["fast", "plain", "guide"] = "fast"
    layers: int | None = None  # Fewer than the model has, to make it fit a chip or compile sooner.

    @property
    def file_name(self) -> str:
        return f"{hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]}.mlirbc"


@dataclass(frozen=True)
class Compiled:
    """What libtpu says of a program. These figures are the compiler's own, and not estimates."""

    argument_bytes: int
    output_bytes: int
    aliased_bytes: int  # Outputs that reuse the memory of an argument.
    temporary_bytes: int
    hlo: str  # The final program, with its operations in the order in which they run.

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes - self.aliased_bytes + self.temporary_bytes


class Refused(Exception):
    """libtpu could not compile a program, most often because it does not fit the chip."""


def capture(simulator: tpu_sim.Simulator, requests: list[Request]) -> list[Path]:
    """Write the program of each request into the simulator's folder, exactly as PJRT would get it on a chip."""
    dump = simulator.folder / "dump"
    dump.mkdir(exist_ok=True)
    settings = {
        "TPU_SIM_DUMP": str(dump),
        "TPU_SIM_LIBTPU": _libtpu(),
        "TPU_SIM_KEEP_LOWERING": "1",  # Keep the operations that only a TPU can run, such as flash attention.
        "TORCH_TPU_TIER2_COMPILATION_CACHE": "disabled",
        "XLA_FLAGS": f"--xla_dump_to={_hlo_folder(simulator)}",  # This reaches libtpu inside the compile options.
    }
    command = [sys.executable, "-m", "benchmarks.tpu_cost.capture", simulator.folder, msgspec.json.encode(requests)]
    environment = os.environ | simulator.environment | settings
    done = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The programs could not be built:\n{done.stderr[-4000:]}")
    return [simulator.folder / request.file_name for request in requests]


def compile_for_chip(simulator: tpu_sim.Simulator, program: Path, chip: str) -> Compiled:
    arguments = [_libtpu(), f"{chip}:2x2", program, program.with_suffix(".options")]
    shutil.rmtree(_hlo_folder(simulator), ignore_errors=True)
    command = [*tpu_sim.without_network(), simulator.built / "compile_for_chip", *arguments]
    done = subprocess.run(command, env=os.environ | _LIBTPU_SETTINGS, capture_output=True, text=True)
    if done.returncode:
        raise Refused(done.stdout.strip() or done.stderr[-600:])
    # The largest, since libtpu also compiles a few small helper programs.
    final = max(_hlo_folder(simulator).glob("*after_codegen.txt"), key=lambda file: file.stat().st_size)
    argument_bytes, output_bytes, aliased_bytes, temporary_bytes = map(int, done.stdout.split())
    return Compiled(argument_bytes, output_bytes, aliased_bytes, temporary_bytes, final.read_text())


def _libtpu() -> str:
    return str(importlib.metadata.distribution("libtpu").locate_file("libtpu/libtpu.so"))


def _hlo_folder(simulator: tpu_sim.Simulator) -> Path:
    return simulator.folder / "hlo"
