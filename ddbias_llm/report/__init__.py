"""The results of an evaluation or an audit for a reader: as `sentences`, as printed `text`, and as a `page`."""
