"""A language model behind an HTTP server. Nothing here needs torch."""
