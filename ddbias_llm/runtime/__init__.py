"""Predicting a file of any length: in parts, on several processes, and again after a kill."""
