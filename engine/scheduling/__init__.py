"""Which tokens run in the next step, and which pages they use. No tensors."""
