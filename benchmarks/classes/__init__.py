"""`DDbiasClassifier` beside its rivals, on real texts with classes that have no order."""
