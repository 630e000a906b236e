"""Chat messages, and the chat templates that turn them into a prompt."""
