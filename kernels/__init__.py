"""Backends: the operations that a step is made of. Internal, and not yet a stable interface."""
