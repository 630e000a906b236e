"""What `llm doctor` reports: a model's fit, checks of the machine, vLLM's needs and other engines' logs."""
