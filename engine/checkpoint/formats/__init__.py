"""What a model's files hold. Each format is presented in Hugging Face's names."""
