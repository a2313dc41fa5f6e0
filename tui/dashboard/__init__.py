"""The sections of the side panel and the Chips screen. Each draws what the engine has already sent as lines of text."""
