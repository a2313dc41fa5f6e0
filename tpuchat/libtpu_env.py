"""The environment variables that tell libtpu which chips are this process's, and how they are wired.

libtpu reads them when the first tensor reaches a chip, so they may be set after torch is imported. Left alone, it
takes every chip of the host, and on a slice it waits for the other hosts.
"""

import importlib.util
import math
import os
import re
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from tpuchat import chips
from tpuchat.errors import BadInput

BOUNDS = ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
# These describe the processes of another job. Kaggle sets the first for every notebook.
OTHER_JOB_VARIABLES = ("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT", "TPU_WORKER_ADDRS")
_TOPOLOGY = "TORCH_TPU_TOPOLOGY"


def has_libtpu(environ: Mapping[str, str]) -> bool:
    """Without it, importing torch_tpu aborts the process."""
    return "TPU_LIBRARY_PATH" in environ or importlib.util.find_spec("libtpu") is not None


def is_another_pythons_libtpu(library_path: str) -> bool:
    """Whether a TPU_LIBRARY_PATH names the libtpu package of another environment, while ours has one too.

    Importing jax or torch_xla sets that variable, and every command of the notebook inherits it. Kaggle's libtpu is far
    too old for torch_tpu.
    """
    package, ours = Path(library_path).parent, importlib.util.find_spec("libtpu")
    is_a_package = package.name == "libtpu" and package.parent.name in ("site-packages", "dist-packages")
    return is_a_package and ours is not None and Path(ours.origin or "").parent != package


def use_own_libtpu(environ: MutableMapping[str, str]) -> None:
    """Do this before torch is imported, which loads the library."""
    if is_another_pythons_libtpu(environ.get("TPU_LIBRARY_PATH", "")):
        del environ["TPU_LIBRARY_PATH"]


def configure_single_chip() -> None:
    """Make this process a whole job, on the one chip that `set_visible_chips` was given."""
    _leave_the_slice()
    bounds = "1,1,1,1" if _generation().devices_per_chip > 1 else "1,1,1"
    os.environ.update(dict.fromkeys(BOUNDS, bounds), CLOUD_TPU_TASK_ID="0")
    # libtpu's lock file admits one process to the whole host. The driver still admits only one to each chip.
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"


def configure_local_group(ranks: int) -> None:
    """Prepare for torch_tpu's `set_tpu_launch_env`, which keeps whatever is already set."""
    _leave_the_slice()
    if math.prod(map(int, re.findall(r"\d+", os.environ.get(_TOPOLOGY, "")))) != ranks:
        os.environ.pop(_TOPOLOGY, None)


def configure_slice(hosts: list[str], host_index: int, ranks: int) -> None:
    """Describe the whole slice, as GKE does and a plain TPU VM may not."""
    if _TOPOLOGY not in os.environ:
        generation = _generation()
        if ranks not in generation.slice_topologies:
            cause = f"tpuchat does not know how {ranks} TPU {generation.name} devices are wired as a slice."
            raise BadInput(cause, f"Set {_TOPOLOGY} on every host, to a value such as 4,4,8.")
        os.environ[_TOPOLOGY] = generation.slice_topologies[ranks]
    os.environ.update(TPU_WORKER_HOSTNAMES=",".join(hosts), TPU_WORKER_ID=str(host_index), NODE_RANK=str(host_index))


def set_visible_chips(indices: list[int]) -> None:
    os.environ.update(dict.fromkeys(chips.VISIBILITY_VARIABLES, ",".join(map(str, indices))))


def keep_only_this_ranks_chip() -> None:
    """Narrow the group's chips to this rank's. Given a list, torch_tpu would take chip LOCAL_RANK of the host."""
    group_chips = list(chips.visible_nodes(chips.on_the_bus(), os.environ))
    set_visible_chips([group_chips[int(os.environ["LOCAL_RANK"])]])


def _leave_the_slice() -> None:
    for name in (*OTHER_JOB_VARIABLES, "JOB_COMPLETION_INDEX", "TORCH_TPU_SLICEBUILDER_ADDRESSES", "WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")


def _generation() -> chips.Generation:
    return chips.on_the_bus()[0].generation
