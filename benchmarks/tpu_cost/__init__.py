"""Estimating what a step costs on a TPU, with no chip and no weights. docs/performance.md has the method."""
