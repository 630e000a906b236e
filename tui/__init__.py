"""The chat screen, its saved conversations, and the pictures that it shares with the other commands."""
