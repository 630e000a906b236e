"""Structured output: JSON schemas and grammars, enforced with token masks."""
