"""The TPU backend, on torch_tpu."""
