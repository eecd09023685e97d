"""The method, on arrays. Nothing here knows of text, files or torch."""
