"""What clients and the engine say to each other. Internal: both sides must be the same version."""
