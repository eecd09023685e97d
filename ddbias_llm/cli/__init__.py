"""The `ddbias` command. Each command imports what it needs when it runs, so that `--help` starts at once."""

import typer

from ddbias_llm.cli import yelp
from ddbias_llm.cli.demo import demo
from ddbias_llm.cli.evaluate import evaluate
from ddbias_llm.cli.fit import fit
from ddbias_llm.cli.predict import predict
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.cli.select import select
from ddbias_llm.cli.suggest import suggest

app: typer.Typer = new_app(help="Correct a language model's biased numeric predictions with a few labels you trust.")
app.command()(demo)
app.command()(predict)
app.command()(fit)
app.command()(evaluate)
app.command()(suggest)
app.command()(select)
app.add_typer(yelp.app, name="yelp")


def main() -> None:
    run(app)
