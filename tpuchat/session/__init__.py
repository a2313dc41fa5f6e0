"""The conversation, the settings and the engine's state, with no UI. Screens render it and `ask` reuses it."""
