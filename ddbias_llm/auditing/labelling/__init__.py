"""Getting labels: the `sampler` orders the rows, `draw` makes a `blind_sheet` with `ids`, and `join` reads it back."""
