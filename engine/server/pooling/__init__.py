"""Routes for models that embed or score."""
