"""Pictures in a chat: decoding them, and their place in the prompt."""
