"""A file for each architecture, from its config to a `ModelSpec`. `registry.py` lists them."""
