"""Starting, reaching and ending the engine."""
