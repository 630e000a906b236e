"""What `scripts/build-binary` runs, and the launcher that it puts at the head of the file."""
