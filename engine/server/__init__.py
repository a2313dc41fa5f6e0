"""The engine's socket: its clients, their requests and the replies that stream back. It never imports torch."""
