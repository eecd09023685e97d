"""The second passes. Each kind is a `Corrector` in a file of its own."""
