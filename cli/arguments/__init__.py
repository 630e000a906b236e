"""Command lines and config files as vLLM takes them, translated to what Typer takes."""
