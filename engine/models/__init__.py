"""From a checkpoint's config to our own description of a model. Each architecture has a small file."""
