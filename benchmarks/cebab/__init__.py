"""Accuracy on CEBaB's restaurant reviews."""
