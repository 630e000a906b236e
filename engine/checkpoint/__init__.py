"""Finding a model, and reading what it says of itself, without torch and without its weights."""
