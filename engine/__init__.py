"""Everything between a model's name and its reply. Internal."""
