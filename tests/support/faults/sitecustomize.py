"""On PYTHONPATH, this plants in rank 1 the fault that TPUCHAT_TEST_FAULT names."""

import os


def fail(*_):
    raise ArithmeticError("its disk is on fire")


if os.environ.get("RANK") == "1" and os.environ["TPUCHAT_TEST_FAULT"] == "load":
    from tpuchat.engine.loading import weights

    weights.load_model = fail
elif os.environ.get("RANK") == "1" and os.environ["TPUCHAT_TEST_FAULT"] == "drift":
    from tpuchat.engine.generation.host_sampler import HostSampler

    HostSampler._pick = lambda _, scores: int(scores.argmin())
