"""The CPU backend: bfloat16 weights, two small C++ kernels, and one compiled layer that serves all layers."""
