"""From the name of a model to its weights on the device."""
