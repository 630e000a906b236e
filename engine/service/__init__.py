"""A model from its name to its replies: the one start-up sequence, and the running engine."""
