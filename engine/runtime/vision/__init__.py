"""Runs a vision tower, and puts its embeddings into the language model's steps."""
