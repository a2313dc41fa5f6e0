"""Finds and downloads models. huggingface_hub is imported inside functions, to keep start-up fast."""
