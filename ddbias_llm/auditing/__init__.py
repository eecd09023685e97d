"""The audit of a judge. A sheet goes down once, and findings come back once.

    sheet and labels -> scored rows -> analyses, each a function to a frozen result -> words, JSON or a page

`running` takes those steps in turn: `sheet` with `labelling`, then `scoring`, which gives the `scored` rows, then
`analyses`. The `result` holds what they found, and `render` words it. `criteria` takes the same steps for each of
several criteria. `importers` make sheets of other tools' logs.
"""

from typing import Any

import ddbias_llm


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that drawing labels and importing logs need not load the solver."""
    if name not in ("audit", "Audit", "audit_criteria", "draw_labels"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(ddbias_llm, name)
