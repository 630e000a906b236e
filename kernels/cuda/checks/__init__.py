"""The kernel self-test: each operation against the reference, on the user's GPU."""
