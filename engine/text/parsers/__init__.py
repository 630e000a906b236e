"""The streaming tool call parser and reasoning parser."""
