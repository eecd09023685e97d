"""`ddbias predict`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.options import Output, with_groups
from ddbias_llm.cli.source import Fitted, Source
from ddbias_llm.errors import InputError


@with_groups
def predict(
    *,
    input: Annotated[Path, Option(help="Table of texts to predict; - is standard input.")],
    output: Output = None,
    fitted: Fitted = None,
    level: Annotated[float, Option(help="Coverage of the prediction intervals.")] = 0.9,
    flag_far: Annotated[bool, Option("--flag-far", help="Mark texts that are unlike every clean example.")] = False,
    source: Source,
) -> None:
    """Append corrected predictions, with intervals, to the rows of a table."""
    from ddbias_llm.core.intervals import examples_needed
    from ddbias_llm.files import check_output
    from ddbias_llm.predictor import COLUMNS
    from ddbias_llm.tables import check_writable, write_table

    examples_needed(level)
    session = source.using(fitted)
    check_output(output, [input, *session.files])
    table, queries = session.read(input)
    check_writable(table.cells, output)
    if taken := [name for name in [*COLUMNS, *["far"] * flag_far] if name in table.cells.columns]:
        raise InputError(f"{input} already has a column {taken[0]!r}, which the output adds; rename or remove it.")
    pipe, _ = session.pipeline()
    write_table(table.cells.join(pipe.predict_details(**queries, level=level, flag_far=flag_far)), output)
