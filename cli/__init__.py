"""The `llm` command. The only place that prints, or turns an error into an exit code."""
