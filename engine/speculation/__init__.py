"""Speculative decoding: where draft tokens come from, and which are worth checking."""
