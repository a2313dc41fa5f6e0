"""The engine's front: the process that owns the socket, the queue, the replies and the ranks, and imports no torch."""
