"""The terminal app. It renders a session, and holds no logic that a script would also need."""
