"""Users' objects as rows and examples, the answers that a model may give, and the table of results."""
