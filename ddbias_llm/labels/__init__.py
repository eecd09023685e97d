"""Getting labels: a `draw` takes rows in the `sampler`'s order and keeps a `record`, and `join` leads labels back."""
