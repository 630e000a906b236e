"""Speech to text: decoding an audio file, and running Whisper over it."""
