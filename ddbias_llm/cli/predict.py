"""`ddbias predict`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.options import Output, RawCsv, with_groups
from ddbias_llm.cli.source import Fitted, PipelineOptions


@with_groups
def predict(
    *,
    input: Annotated[Path, Option(help="Table of texts to predict; - is standard input.")],
    output: Output = None,
    raw_csv: RawCsv = False,
    fitted: Fitted = None,
    level: Annotated[float, Option(help="Coverage of the prediction intervals.")] = 0.9,
    flag_far: Annotated[bool, Option("--flag-far", help="Mark texts that are unlike every clean example.")] = False,
    explain: Annotated[bool, Option("--explain", help="Add a column for each term of the correction.")] = False,
    resume: Annotated[
        bool, Option("--resume", help="Insist on a file as --output, without which no run can resume.")
    ] = False,
    source: PipelineOptions,
) -> None:
    """Append corrected predictions, with intervals, to the rows of a table. A run that stopped resumes."""
    from ddbias_llm.core.intervals import examples_needed
    from ddbias_llm.io.tables import open_table
    from ddbias_llm.jobs.job import check_destination, how_it_began, predict_file, resumable
    from ddbias_llm.jobs.processes import Processes
    from ddbias_llm.jobs.queries import Queries
    from ddbias_llm.jobs.reply_log import keeping_replies
    from ddbias_llm.models.precision import keeping_precision
    from ddbias_llm.steps.pairs import POSITION_BIAS

    examples_needed(level)
    with Processes.joined() as processes:
        files = source.using(fitted)
        processes.check([input, *files.paths], source.loading.device_map)
        check_destination(output, [input, *files.paths], resume, processes)
        with open_table(input, files.columns.names, source.encodings.of_input) as file:
            extra = [POSITION_BIAS] * files.swapped + ["far"] * flag_far
            queries = Queries(file, files.fitted_columns(), output, extra=extra, explain=explain)
            method, precision = how_it_began(output, processes)
            model_names = [source.loading.model, source.loading.revision, str(fitted)]
            with keeping_replies(resumable(output), model_names), keeping_precision(precision):
                pipe, _ = files.pipeline(method=method)
                predict_file(pipe, queries, level, output, processes, not raw_csv)
