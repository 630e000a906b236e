"""The checks that `llm doctor` makes of a machine: GPUs, host, packages and the hub."""
