"""Planning how a model is spread over chips, from its config alone."""
