"""What a second pass knows of a row. Each kind is a `Featurizer` in a file of its own."""
