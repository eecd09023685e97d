"""What users give: their tables, rows and examples, the answers that a model may write, and its replies."""
