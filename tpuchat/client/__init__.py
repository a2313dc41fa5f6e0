"""Starts the engine's process, talks to it over its socket, and stops it."""
