"""Run as a script: DEVICE RANKS -m MODULE ARGUMENTS..., under the same loopback torchrun as the engine's."""

import os
import sys

import torch
from torch.distributed import run

from tpuchat.engine import hash_seed
from tpuchat.engine.distributed import launcher

if __name__ == "__main__":
    (device, ranks, *command), sys.argv[1:] = sys.argv[1:], []
    if device == "tpu":
        torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=int(ranks))
    os.environ.update({"OMP_NUM_THREADS": "1", hash_seed.VARIABLE: hash_seed.VALUE})
    run.main([*launcher.on_loopback(), f"--nproc-per-node={ranks}", *command])
