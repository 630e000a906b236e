"""`llm serve`: the port, uvicorn, signals and connection limits."""
