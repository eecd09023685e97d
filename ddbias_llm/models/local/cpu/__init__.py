"""What makes a local model faster on a CPU, with the same numbers."""
