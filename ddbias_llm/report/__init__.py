"""An audit's results for a reader: as `sentences`, as `plain` text or JSON, and as a `page` with its `charts`."""
