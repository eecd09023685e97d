"""Progress bars that appear, on standard error, only once the work has proved long."""

import sys
from typing import Any

from tqdm import tqdm


def progress(description: str, **options: Any) -> tqdm:
    """Return a progress bar. The `options` are those of tqdm."""
    live = sys.stderr.isatty()
    return tqdm(desc=description, delay=3, mininterval=0.2 if live else 20, leave=not live, **options)
