"""On PYTHONPATH, this makes rank 1 raise as it starts to load the weights."""

import os


def fail(*_):
    raise ArithmeticError("its disk is on fire")


if os.environ.get("RANK") == "1":
    from tpuchat.engine.loading import weights

    weights.load_model = fail
