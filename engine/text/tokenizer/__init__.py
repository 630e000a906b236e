"""Tokenizers: Hugging Face's, GGUF's and Mistral's, behind one interface."""
