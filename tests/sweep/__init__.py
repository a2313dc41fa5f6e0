"""The sweep: a tiny model of every type in transformers, played through the engine. See docs/models.md."""
