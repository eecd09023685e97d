"""`ddbias predict`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.options import (
    CleanOptions,
    MethodOptions,
    ModelOptions,
    Output,
    PromptOptions,
    TextOptions,
    build_pipeline,
    with_groups,
)
from ddbias_llm.errors import InputError


@with_groups
def predict(
    *,
    model: Annotated[str, Option(help="Hub name, folder or PEFT adapter of a causal language model.")],
    clean: Annotated[Path | None, Option(help="CSV of texts with labels that you trust.")] = None,
    input: Annotated[Path, Option(help="CSV of texts to predict.")],
    output: Output = None,
    level: Annotated[float, Option(help="Coverage of the prediction intervals.")] = 0.9,
    examples: CleanOptions,
    text: TextOptions,
    prompt: PromptOptions,
    method: MethodOptions,
    loading: ModelOptions,
) -> None:
    """Append corrected predictions, with intervals, to the rows of a table."""
    from ddbias_llm.core.intervals import examples_needed
    from ddbias_llm.files import check_output
    from ddbias_llm.predictor import COLUMNS
    from ddbias_llm.tables import write_table

    examples_needed(level)
    check_output(output, [input, clean, prompt.template_file, prompt.instruction_file])
    pipe = build_pipeline(model, prompt, method, loading)
    fields = prompt.fields(model, loading.revision)
    table, queries = text.read(input, fields, [])
    if taken := [name for name in COLUMNS if name in table.cells.columns]:
        raise InputError(f"{input} already has a column {taken[0]!r}, which the output adds; rename or remove it.")
    if clean is not None:
        pipe.fit(**examples.read(clean, text, fields))
    elif examples != CleanOptions():
        raise InputError("--label-column, --group and --proxy describe the clean file, but no --clean was given.")
    write_table(table.cells.join(pipe.predict_details(queries, level)), output)
