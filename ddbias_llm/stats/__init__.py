"""The audit's mathematics, on arrays. It knows no text, files or models."""
