"""A saved fit behind HTTP: `app` takes requests, `batching` gathers them, and `predictor` answers their rows."""
