"""Markdown, laid out a line at a time as a reply streams in."""
