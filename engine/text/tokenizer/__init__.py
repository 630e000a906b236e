"""Tokenizers: Hugging Face's and Mistral's, behind one interface."""
