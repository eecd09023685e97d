"""The commands that correct predictions: fit, predict, evaluate, suggest, select and serve.

Each imports what it needs when it runs, so that `--help` stays quick.
"""

import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ddbias_llm.cli.options import MAX_PORT, ModelOptions, Output, RawCsv, TextOptions, column_names, with_groups
from ddbias_llm.cli.source import REVISIONS, FittedFolder, PipelineOptions
from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    from ddbias_llm.estimator import Estimator


@with_groups
def fit(
    *,
    save: Annotated[Path | None, Option(help="Folder for the fit. By default that of --fitted.")] = None,
    fitted: Annotated[Path | None, Option(help="A saved fit, to which the clean examples are added.")] = None,
    source: PipelineOptions,
) -> None:
    """Learn a correction from clean examples, or add them to a saved fit, and save it."""
    from ddbias_llm.runtime.saving import check_destination

    if not source.clean:
        raise InputError("Give the labels that you trust with --clean.")
    if not (save := save or fitted):
        raise InputError("Give a folder for the fit with --save.")
    check_destination(save)
    pipe = _extended(source, fitted) if fitted else source.using(None).pipeline()
    pipe.save(save)
    print(
        f"Saved in {save}, with the labels, and features from which short texts can be pieced together.",
        file=sys.stderr,
    )


def _extended(source: PipelineOptions, fitted: Path) -> "Estimator":
    """Load a saved fit, and add the clean examples to it."""
    examples = source.examples
    if examples.proxy or examples.proxy_reference or examples.confounded:
        raise InputError("--proxy and --confounded cannot be added to a saved fit; fit again on all the examples.")
    files = replace(source, clean=None).using(fitted, labels_elsewhere=True)
    files = replace(files, source=source)  # so that the clean files are read in their own encoding
    _, rows = files.read_labelled(source.clean or [], [], files.fitted_columns())
    return files.pipeline().partial_fit(**rows)


@with_groups
def predict(
    *,
    input: Annotated[Path, Option(help="Table of texts to predict, or a folder or glob of them; - is standard input.")],
    output: Annotated[
        Path | None,
        Option(help="A folder, or a file in the format of its suffix. Without it, CSV goes to standard output."),
    ] = None,
    raw_csv: RawCsv = False,
    fitted: FittedFolder = None,
    level: Annotated[float, Option(help="Coverage of the intervals, or of the candidates.")] = 0.9,
    flag_far: Annotated[bool, Option("--flag-far", help="Mark texts that are unlike every clean example.")] = False,
    explain: Annotated[bool, Option("--explain", help="Add a column for each term of the correction.")] = False,
    resume: Annotated[
        bool, Option("--resume", help="Insist on a file as --output, and finish an older release's run.")
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster; local starts one on this machine.")
    ] = None,
    ray_cpus: Annotated[
        int | None, Option(min=1, help="CPUs for each of its workers. By default 1, or up to 8 for a model on CPUs.")
    ] = None,
    source: PipelineOptions,
) -> None:
    """Append corrected predictions, with intervals or candidates, to a table. A run that stopped resumes."""
    from ddbias_llm.correction.intervals import examples_needed
    from ddbias_llm.data.tables import open_table
    from ddbias_llm.runtime.jobs import Job, Processes, Queries, check_destination, resumable, unfinished_run
    from ddbias_llm.runtime.journal import keeping_replies
    from ddbias_llm.runtime.sharded import FolderJob, names_a_folder

    examples_needed(level)
    if ray_cpus and ray is None:
        raise InputError("--ray-cpus goes with --ray, which was not given.")
    with Processes.joined() as processes:
        files = source.using(fitted)
        processes.check([input, *files.paths], source.loading.device_map)
        if ray is not None or names_a_folder(output, input):
            if processes.size > 1:
                raise InputError("The processes of accelerate write one file. Name one, or use --ray without them.")
            predictor = files.batch_predictor(level=level, explain=explain, flag_far=flag_far)
            encoding, inputs = source.encodings.of_input, [input, *files.paths]
            folder_job = FolderJob(predictor, files.fitted_columns(), encoding, not raw_csv, files.digest(level))
            folder_job.write(input, output, inputs, ray, ray_cpus)
            return
        check_destination(output, [input, *files.paths], resume, processes)
        with open_table(input, files.columns.names, source.encodings.of_input) as file:
            added = files.result_columns + ["far"] * flag_far
            queries = Queries(file, files.fitted_columns(), output, added=added, explain=explain)
            settings, unfinished = files.digest(level), unfinished_run(output, processes)
            model_names = [source.loading.model, source.loading.revision, str(fitted)]
            with keeping_replies(resumable(output), model_names) as log:
                if output and unfinished:
                    pipe = files.resumed_pipeline(unfinished, settings, output, log)
                else:
                    pipe = files.pipeline(reply_log=log)
                job = Job(
                    pipe,
                    queries,
                    level,
                    processes,
                    settings,
                    makes_its_fit=bool(source.clean),
                    may_change_fit=resume and not fitted,
                )
                job.write(output, escape_formulas=not raw_csv)


@with_groups
def evaluate(
    *,
    fitted: FittedFolder = None,
    test: Annotated[Path | None, Option(help="Other trusted labels to judge on, in place of the clean ones.")] = None,
    by: Annotated[str | None, Option(help="Column for whose groups the bias is given, before and after.")] = None,
    level: Annotated[float, Option(help="Coverage of the intervals, by which the verdict goes.")] = 0.9,
    report: Annotated[Path | None, Option(help="Also write an HTML page here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of text.")] = False,
    source: PipelineOptions,
) -> None:
    """Say whether the model is biased and whether the correction helps, beside the simple baselines."""
    from ddbias_llm.correction.intervals import check_level
    from ddbias_llm.data.files import check_output

    check_level(level)
    files = replace(source.using(fitted, labels_elsewhere=test is not None), takes_unlabelled=True)
    if not (fitted or source.clean):
        raise InputError("Give the labels that you trust with --clean, or a saved fit with --fitted.")
    if by and fitted and not test:
        raise InputError("A saved fit keeps no other columns, so --by needs --test, or --clean in place of --fitted.")
    check_output(report, [test, *files.paths])
    table, rows = files.read_labelled([test], [by], files.fitted_columns()) if test else (None, {})
    groups = (table or files.clean_table([by])).column(by) if by else None
    evaluation = files.pipeline().evaluate(**rows, by=groups, level=level)
    said = json.dumps(evaluation.to_dict(), indent=2) if as_json else evaluation
    print(said, file=sys.stderr if str(report) == "-" else sys.stdout)
    if report:
        evaluation.save_report(report, subject=_subject(source, [test] if test else source.clean or [fitted]))


def _subject(source: PipelineOptions, labels: Sequence[Path | None]) -> str:
    """Name the judge and the files of labels, for the report's title."""
    judge = source.score_column[0] if source.score_column else source.loading.model
    name = f"“{judge}”" if judge else "the scores"
    return f"{name} on {' and '.join(path.name for path in labels if path)}"


@with_groups
def suggest(
    *,
    input: Annotated[Path, Option(help="Table of unlabelled texts to choose from.")],
    k: Annotated[int, Option("-k", min=1, help="How many rows to choose.")] = 10,
    output: Output = None,
    raw_csv: RawCsv = False,
    fitted: FittedFolder = None,
    source: PipelineOptions,
) -> None:
    """Choose the rows to label next, best first. Clean examples, if you have any, are taken into account."""
    from ddbias_llm.data.files import check_output
    from ddbias_llm.data.tables import check_writable, write_table

    files = source.using(fitted)
    check_output(output, [input, *files.paths])
    table, texts = files.read_texts(input)
    check_writable(table.cells, output)
    pipe = files.pipeline()
    write_table(table.cells.iloc[pipe.suggest(texts, k)], output, not raw_csv, table.originals)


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
    from ddbias_llm.correction.selection import select_unbiased
    from ddbias_llm.data.files import check_output
    from ddbias_llm.data.tables import check_writable, read_table, write_table
    from ddbias_llm.scorers.prompts import PromptSettings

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


@with_groups
def serve(
    *,
    fit: Annotated[Path, Argument(help="A folder that `ddbias fit` saved.")],
    host: Annotated[str, Option(help="0.0.0.0 lets in other machines, and needs DDBIAS_SERVE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=MAX_PORT, help="0 takes any free one.")] = 8000,
    score_pattern: Annotated[str | None, Option(help="A regular expression whose group is the score.")] = None,
    loading: ModelOptions,
) -> None:
    """Answer requests for corrected predictions over HTTP, from a saved fit."""
    from ddbias_llm.classifier import estimator_of
    from ddbias_llm.runtime import saving
    from ddbias_llm.runtime.predictor import Predictor
    from ddbias_llm.runtime.serving import make_app
    from ddbias_llm.web import listen

    arguments = loading.arguments()
    revisions = [arguments.pop(name) for name in REVISIONS]
    if any(revisions):
        raise InputError("A saved fit names its own revisions; leave out --revision and --embedder-revision.")
    with listen(host, port) as listener:
        saved = saving.load(fit.expanduser())
        predictor = Predictor(estimator_of(saved, name=fit, score_pattern=score_pattern, **arguments))
        app = make_app(predictor, listener.host_names, listener.token)
        fields = ", ".join(predictor.row.model_fields)
        lines = [
            f"Serving {fit} at {listener.url}/predict",
            f"Each row needs: {fields}. Ctrl+C stops, once what was accepted is answered.",
        ]
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that an orderly stop has the exit status 0
        listener.run(app, "\n".join(lines), seconds_to_finish=None)
