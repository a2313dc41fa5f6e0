"""The terminal app. It displays a session, and holds no logic that a script would also need."""
