"""`llm doctor`: a module for each subject (machine, model, log, vLLM), with its output and its JSON."""
