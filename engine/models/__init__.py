"""From a foreign config to our own description of a model: one small file a family."""
