"""One module for each claim. `run` gives its records, `summary` a short table of them and `plot` its figure."""
