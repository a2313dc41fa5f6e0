"""Compares two checkpoints on the host, a chunk of one tensor at a time. Start at `comparison.py`."""
