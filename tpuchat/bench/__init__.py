"""What `tpuchat bench` runs: the engine and plain transformers, timed side by side."""
