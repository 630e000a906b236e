"""`llm doctor`: a module for each thing that it looks at, with its screen and its JSON."""
