"""`llm chat` in its three modes: full screen, line by line (`--plain`), or one answer (`-p`)."""
