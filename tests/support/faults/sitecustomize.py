"""On PYTHONPATH, this plants in the engine's ranks the fault that TPUCHAT_TEST_FAULT names. See `driving.plant`."""

import ctypes
import os
import signal
import threading
from pathlib import Path

FAULT = os.environ["TPUCHAT_TEST_FAULT"]
TRIGGER = 13  # The faults of a prefill strike only at a prompt that holds the word w13.


def fail(*_):
    raise ArithmeticError("its disk is on fire")


def hold_the_gil():
    """Keep a core busy, as a compiler would, with no other thread able to run until the test removes the file."""
    (holding := Path(os.environ["TPUCHAT_HOME"], "holding")).touch()
    ctypes.PyDLL(None).system(f"while [ -e '{holding}' ]; do :; done".encode())


IN_PREFILL = {
    "raise": fail,
    "die": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "hang": threading.Event().wait,
    "hold the GIL": hold_the_gil,
}


def plant_in_prefill(fault):
    from tpuchat.engine.runtime.model_runner import ModelRunner

    prefill = ModelRunner.prefill

    def faulty(runner, ids, *rest, **options):
        if TRIGGER in ids and len(ids) < 8:  # The start-up check's prompt is longer.
            with Path(os.environ["TPUCHAT_HOME"], "strikes").open("a") as strikes:
                strikes.write("x")
            fault()
        return prefill(runner, ids, *rest, **options)

    ModelRunner.prefill = faulty


if os.environ.get("RANK") == "1" and FAULT == "linger":  # As an exiting process does, it has closed its output.
    os.close(1)
    os.close(2)
    Path(os.environ["TPUCHAT_HOME"], "lingering").touch()
    signal.alarm(120)  # If the engine fails to end it, it must still not outlive the tests.
    signal.pause()
elif os.environ.get("RANK") == "1" and FAULT == "load":
    from tpuchat.engine.loading import weights

    weights.load_model = fail
elif os.environ.get("RANK") == "1" and FAULT == "drift":
    from tpuchat.engine.generation.host_sampler import HostSampler

    HostSampler._pick = lambda _, scores: int(scores.argmin())
elif "TPUCHAT_PARENT" in os.environ and FAULT in IN_PREFILL:
    plant_in_prefill(IN_PREFILL[FAULT])
elif FAULT == "hang":
    from tpuchat.engine.server import health

    health.STALLED_SECONDS = 12  # So that the front does not take a minute to notice.
