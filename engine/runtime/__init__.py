"""The part of the engine that holds tensors."""
