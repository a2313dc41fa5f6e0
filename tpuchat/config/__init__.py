"""Settings from flags, the config file and `/set`, and the other files that users hand us."""
