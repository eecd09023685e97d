"""`audit` beside its peers."""
