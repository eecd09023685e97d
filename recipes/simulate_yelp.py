"""Write a stand-in for the Yelp dump: CEBaB's real reviews, dealt to simulated restaurants with simulated check-ins.

python recipes/simulate_yelp.py --output runs/dump [--data CEBaB-v1.1.zip]
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.running import new_app, run
from ddbias_llm.errors import InputError
from ddbias_llm.paper.cebab import load_split
from ddbias_llm.paper.yelp.simulation import simulate_dump

app = new_app()


@app.command(help="Write a simulated dump in Yelp's format, in which location confounds by a known amount.")
def main(
    output: Annotated[Path, Option(help="A new folder for the dump and truth.csv.")],
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    restaurants: Annotated[int, Option(min=1)] = 1200,
    reviews: Annotated[int, Option(min=1, help="How many reviews each restaurant gets.")] = 100,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    if any(output.glob("*.json")):
        raise InputError(f"{output} already holds a dump, which would be overwritten; choose a new folder.")
    simulate_dump(load_split("train_inclusive", data), output, restaurants, reviews, seed)


if __name__ == "__main__":
    run(app)
