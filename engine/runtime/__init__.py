"""The part of the engine that holds the buffers and drives a back end."""
