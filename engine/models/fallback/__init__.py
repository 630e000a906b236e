"""What is inferred about a model that our own engine does not run."""
