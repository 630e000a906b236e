"""The full-screen chat (Textual), its history, and the memory bar that the doctor shares."""
