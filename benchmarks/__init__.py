"""Benchmarks that need no TPU. `tpuchat bench` is the one for a real chip."""

import os

# Importing torch would load libtpu, which takes seconds and may ask the cloud metadata server. The simulator's
# processes turn the loading back on.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
