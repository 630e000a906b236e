"""`llm chat`: the screen, a conversation line by line, or one answer."""
