"""Settings from flags, the config file and `/set`, and parsers for tp_plan files and transcripts."""
