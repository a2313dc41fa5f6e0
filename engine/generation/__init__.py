"""The state of one reply, and the ways to choose its tokens."""
