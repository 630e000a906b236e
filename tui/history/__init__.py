"""Saved conversations, which the screen shares with `--plain`. Nothing here imports Textual."""
