"""`ddbias import`"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ddbias_llm.cli.options import Output

SystemFrom = Annotated[
    list[str] | None,
    Option(metavar="FIELD", help="The field of the logs that names the systems, such as metadata.prompt. Repeatable."),
]


def import_results(
    logs: Annotated[list[Path], Argument(help="Result files of promptfoo, Inspect or DeepEval.")],
    output: Output = None,
    metric: Annotated[
        str | None, Option(help="The metric for the column judge. By default one that a model graded.")
    ] = None,
    system_from: SystemFrom = None,
) -> None:
    """Turn the results of promptfoo, Inspect or DeepEval into a sheet to label and audit."""
    from ddbias_llm.auditing.importers import check_unlabelled, import_logs
    from ddbias_llm.io.files import check_output
    from ddbias_llm.io.tables import write_table

    check_output(output, logs)
    sheet = import_logs(logs, metric, system_from or [])
    rows = sheet.rows
    check_unlabelled(output, list(rows.columns))
    write_table(rows, output)

    name = shlex.quote(str(output)) if output and str(output) != "-" else "SHEET"
    scale = "0 1" if rows["judge"].dropna().between(0, 1).all() else "LOW HIGH"
    flags = f"--system-column system --context-column context --scale {scale}"
    others = f" --metric chooses another: {', '.join(map(repr, sheet.others))}." if sheet.others else ""
    slices = f"An audit's --by can take {', '.join(map(repr, sheet.carried))}.\n" if sheet.carried else ""
    print(
        f"Rows: {len(rows):,}. Systems: {rows['system'].nunique():,}. The column judge is {sheet.metric!r}.{others}\n"
        f"{slices}Next, draw rows to label, fill them in, and audit:\n"
        f"  ddbias label {name} --output todo.xlsx {flags}\n"
        f"  ddbias audit {name} --labels todo.xlsx {flags} --group group",
        file=sys.stderr,
    )
