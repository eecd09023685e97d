"""`ddbias select`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.options import Output, RawCsv, TextOptions, column_names, with_groups
from ddbias_llm.errors import InputError


@with_groups
def select(
    *,
    input: Annotated[Path, Option(help="The pool to choose from.")],
    proxy: Annotated[list[str], Option(help="Column of a proxy for the confounder; several, with commas.")],
    k: Annotated[int, Option("-k", help="How many rows to choose.")] = 60,
    features: Annotated[
        list[str] | None, Option(help="Numeric columns, with commas; or one column of texts, compared by their words.")
    ] = None,
    model: Annotated[str | None, Option(help="In place of --features: a model that represents the texts.")] = None,
    output: Output = None,
    raw_csv: RawCsv = False,
    encoding: Annotated[str, Option(help="Of the pool, such as cp1252 or utf-16.")] = "utf-8",
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Of the folds and projections.")] = 0,
    text: TextOptions,
) -> None:
    """Choose rows whose features are independent of a proxy for the confounder, best first."""
    from ddbias_llm.io.files import check_output
    from ddbias_llm.io.tables import check_writable, read_table, write_table
    from ddbias_llm.models.prompts.settings import PromptSettings
    from ddbias_llm.selection.unbiased import select_unbiased

    if bool(features) == bool(model):
        raise InputError("Give either --features or --model.")
    check_output(output, [input])
    proxies = column_names(proxy)
    if model:
        table, values = text.read(input, PromptSettings.recorded(model).fields, proxies, encoding)
    else:
        if text.text_column != "text":
            raise InputError("--text-column goes with --model; name the column in --features instead.")
        names = column_names(features)
        table = read_table(input, [*names, *proxies], encoding)
        values = table.values(names)
    check_writable(table.cells, output)
    chosen = select_unbiased(values, table.values(proxies), k, model=model, seed=seed)
    write_table(table.cells.iloc[chosen.indices], output, not raw_csv, table.originals)
    print(
        f"Dependence between the features and the proxy, from 0 to 1: {chosen.dependence_before:.2f} before, in all "
        f"{len(values):,} rows; {chosen.dependence_after:.2f} after, in the {k} chosen.",
        file=sys.stderr,
    )
