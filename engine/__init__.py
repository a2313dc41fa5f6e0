"""The background process, or group of them, that holds the model. The only part that imports torch."""
