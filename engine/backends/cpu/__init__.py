"""What makes a CPU fast: narrow weights, two small kernels, and one compiled layer for all layers."""
