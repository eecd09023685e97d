"""`ddbias fit`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.options import with_groups
from ddbias_llm.cli.source import PipelineOptions
from ddbias_llm.errors import InputError


@with_groups
def fit(
    *, save: Annotated[Path, Option(help="Folder for the fit, which --fitted then loads.")], source: PipelineOptions
) -> None:
    """Learn a correction from clean examples, and save it."""
    from ddbias_llm.io.saved import check_destination

    if not source.clean:
        raise InputError("Give the labels that you trust with --clean.")
    check_destination(save)
    source.using(None).pipeline()[0].save(save)
    print(
        f"Saved in {save}, with the labels, and features from which short texts can be pieced together.",
        file=sys.stderr,
    )
