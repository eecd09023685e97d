"""Benchmark tasks, and the protocol by which methods are compared on them."""
