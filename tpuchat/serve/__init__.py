"""The OpenAI-compatible endpoint. It is a client of the engine, like the app."""
