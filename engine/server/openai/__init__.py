"""OpenAI's protocols: chat completions, completions and responses."""
