"""`ddbias suggest`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.options import Output, RawCsv, with_groups
from ddbias_llm.cli.source import Fitted, PipelineOptions


@with_groups
def suggest(
    *,
    input: Annotated[Path, Option(help="Table of unlabelled texts to choose from.")],
    k: Annotated[int, Option("-k", min=1, help="How many rows to choose.")] = 10,
    output: Output = None,
    raw_csv: RawCsv = False,
    fitted: Fitted = None,
    source: PipelineOptions,
) -> None:
    """Choose the rows to label next, best first. Clean examples, if you have any, are taken into account."""
    from ddbias_llm.io.files import check_output
    from ddbias_llm.io.tables import check_writable, write_table

    files = source.using(fitted)
    check_output(output, [input, *files.paths])
    table, texts = source.text.read(input, files.fields, [], source.encodings.of_input)
    check_writable(table.cells, output)
    pipe, _ = files.pipeline()
    write_table(table.cells.iloc[pipe.suggest(texts, k)], output, not raw_csv, table.originals)
