"""The state of a chat and what a user can do to it, with no UI. The app and `tpuchat ask` are both built on it."""
