"""The `ddbias` command. Each command imports what it needs when it runs, so that `--help` starts at once."""

import atexit
import gc
from typing import Annotated

import typer

from ddbias_llm import __version__
from ddbias_llm.cli import yelp
from ddbias_llm.cli.audit import audit, import_results
from ddbias_llm.cli.compare import compare
from ddbias_llm.cli.correcting import evaluate, fit, predict, select, serve, suggest
from ddbias_llm.cli.demo import demo
from ddbias_llm.cli.label import label
from ddbias_llm.cli.running import CommandWithSettings, new_app, run

app: typer.Typer = new_app(
    CommandWithSettings, help="Correct a language model's biased numeric predictions with a few labels you trust."
)
app.command()(demo)
app.command()(audit)
app.command()(compare)
app.command()(label)
app.command("import")(import_results)
app.command()(predict)
app.command()(fit)
app.command()(serve)
app.command()(evaluate)
app.command()(suggest)
app.command()(select)
app.add_typer(yelp.app, name="yelp")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ddbias-llm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(100_000)  # a long table's many lists would otherwise set off searches of all that is imported
    atexit.register(gc.freeze)  # and so would the end of the process, several times
    run(app)
