"""Where a model's files are: a folder, the Hugging Face hub, or its cache."""
