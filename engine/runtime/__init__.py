"""The part of the engine that holds the buffers and drives a backend."""
