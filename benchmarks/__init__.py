"""The project's measurements. Each is run from the repository's root, as `python -m benchmarks.NAME`."""
