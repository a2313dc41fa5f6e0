"""Saved chats, in SQLite."""
