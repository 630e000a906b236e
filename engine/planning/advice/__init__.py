"""What to tell a user whose model does not fit, and what else the memory would allow."""
