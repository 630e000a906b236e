"""Structured output (guided decoding): JSON schemas and grammars, enforced with token bitmasks."""
