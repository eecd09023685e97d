"""`ddbias label`"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ddbias_llm.cli.options import EncodingOptions, Ends, Output, parse_choices, with_groups
from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Names = list[str] | None

_MAX_OPTIONS = 21  # that are taken from existing labels


@with_groups
def label(
    *,
    sheet: Annotated[Path, Argument(help="The judged rows.")],
    k: Annotated[int, Option("-k", min=1, help="How many rows to draw.")] = 60,
    output: Output = None,
    text_column: Annotated[Names, Option(help="The text to label, by default text. Twice for pairs.")] = None,
    context_column: Annotated[str | None, Option(help="Shown before it, by default context if there is one.")] = None,
    system_column: Annotated[Names, Option(help="Evens out the labels among its values. Twice for pairs.")] = None,
    label_column: Annotated[Names, Option(help="Labels that the sheet has, by default label. Repeatable.")] = None,
    labels: Annotated[list[Path] | None, Option(help="A filled sheet of an earlier round. Repeatable.")] = None,
    scale: Annotated[Ends, Option(metavar="LOW HIGH", help="The numbers in a workbook's drop-down.")] = None,
    step: Annotated[float | None, Option(help="Their spacing, such as 0.5. By default whole numbers.")] = None,
    choices: Annotated[str | None, Option(help="In place of a scale, words: no,yes or poor=1,fair=2.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Of the draw.")] = 0,
    encodings: EncodingOptions,
) -> None:
    """Draw rows for people to label, in a shuffled sheet that hides the scores and the systems."""
    import numpy as np
    import pandas as pd

    from ddbias_llm.io.blind_sheet import LABEL, blind_sheet, check_unfilled, write_blind_sheet
    from ddbias_llm.io.files import check_output
    from ddbias_llm.io.labelling import read_labels
    from ddbias_llm.io.tables import read_table
    from ddbias_llm.selection.labelling import draw_to_label

    texts, systems, raters, rounds = text_column or ["text"], system_column or [], label_column or [], labels or []
    if len(texts) > 2 or len(systems) > len(texts):
        raise InputError("Give --text-column once, or twice for pairs, and --system-column no more often.")
    options = _asked_options(scale, step, choices)
    check_output(output, [sheet, *rounds])
    check_unfilled(output)
    encodings.warn_if_shared([sheet], rounds)
    contexts = [context_column] if context_column else []
    table = read_table(sheet, [*contexts, *texts, *systems, *([] if rounds else raters)], encodings.of_input)
    own = [name for name in raters or [LABEL] if table.has(name)]
    named = [table.position(name) for name in (*contexts, *texts, *systems, *own)]
    if len(set(named)) < len(named):
        raise InputError("The text, context, system and label columns must all be different ones.")
    if not contexts and table.has("context") and table.position("context") not in named:
        contexts = ["context"]

    known = [table.column(name).where(table.filled(name)) for name in own]
    earlier = read_labels(table, rounds, raters, encodings.of_clean)
    if absent := [name for name in raters if name not in own and name.strip() not in earlier]:
        raise InputError(f"Neither {sheet} nor a file of --labels has labels in a column {absent[0]!r}.")
    known += [column for _, column in earlier.items()]
    labelled = pd.DataFrame(dict(enumerate(known)), index=table.cells.index).notna().any(axis=1).to_numpy()
    eligible = np.all([table.column(name).str.strip() != "" for name in texts], axis=0)
    if not (eligible & ~labelled).any():
        raise InputError(f"{sheet} has no row with a text and without a label, so there is nothing to draw.")
    codes = np.zeros(len(labelled), int)
    if systems:
        each, names = pd.factorize(pd.concat([table.column(name).str.strip() for name in systems]))
        each = each.reshape(len(systems), -1)
        codes = pd.factorize(each.min(axis=0) * len(names) + each.max(axis=0))[0]  # a pair in either order
    drawn = draw_to_label(codes, labelled, eligible, k, seed)
    write_blind_sheet(blind_sheet(table, drawn, [*contexts, *texts], systems), output, options or _used_options(known))

    flags: dict[str, Sequence[object]] = {
        "--labels": [*rounds, output if output and str(output) != "-" else "FILLED"],
        "--text-column": text_column or [],
        "--context-column": contexts,
        "--system-column": systems,
        "--label-column": raters,
        "--input-encoding": [encodings.of_input] if encodings.of_input != "utf-8" else [],
        "--choices": [choices] if choices else [],
    }
    given = shlex.join([str(sheet), *(str(part) for flag in flags for value in flags[flag] for part in (flag, value))])
    ends = "" if choices else f" --scale {scale[0]:.12g} {scale[1]:.12g}" if scale else " --scale LOW HIGH"
    print(
        f"Drew {len(drawn):,} of {len(labelled):,} rows. Fill in the column {LABEL!r} from the top, keep the ids, and "
        f"then run:\n  ddbias audit {given}{ends} --score-column JUDGE",
        file=sys.stderr,
    )


def _asked_options(scale: Ends, step: float | None, choices: str | None) -> list[str | float]:
    from ddbias_llm.data.choices import Choices
    from ddbias_llm.data.scale import Scale

    if (scale and choices is not None) or (step is not None and not scale):
        raise InputError("Give either --scale, with --step if you like, or --choices.")
    if choices is not None:
        return [word for word, _ in Choices.of(parse_choices(choices)).values]
    return list(Scale.of(scale, step).numbers) if scale else []


def _used_options(known: list["pd.Series"]) -> list[str | float]:
    """The words among existing labels, or the whole numbers that they span; 1 to 5 unless they show otherwise."""
    import math

    import pandas as pd

    from ddbias_llm.data.rows import as_text

    used = {text.casefold(): text for column in known for text in map(str.strip, map(as_text, column.dropna()))}
    numbers = pd.to_numeric(pd.Series([text.replace(",", ".") for text in used]), errors="coerce")
    numbers = numbers[numbers.abs() < math.inf]
    if len(numbers) < len(used) / 2:
        return [used[word] for word in sorted(used)[:_MAX_OPTIONS]]
    if numbers.between(1, 5).all():
        return [1, 2, 3, 4, 5]
    low, high = min(math.floor(numbers.min()), 1), max(math.ceil(numbers.max()), 1)
    return _asked_options((low, high), 1, None)
