"""Models on the Hub, in its cache and in folders. huggingface_hub is imported late, to keep start-up quick."""
