"""The messages between clients and the engine. They are not public, so both sides must be the same version."""
