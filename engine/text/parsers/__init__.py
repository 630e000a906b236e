"""Streaming parsers for tool calls and reasoning."""
