"""`llm models`, `llm pull` and `llm rm`."""
