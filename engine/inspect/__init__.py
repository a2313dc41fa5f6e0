"""Looking inside a model: its structure, its tensors and what its layers predict."""
