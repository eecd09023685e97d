"""The steps of a prediction, and what chooses them: the `methods` of each release, and the order of `pairs`."""
