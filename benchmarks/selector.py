"""Time the selector on a large generated pool.

python -m benchmarks.selector
"""

from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.usage import measured
from ddbias_llm import select_unbiased
from ddbias_llm.cli.running import new_app, run

app = new_app()


@app.command(help="Time and peak memory of choosing 60 rows by latitude and longitude.")
def main(rows: int = 100_000, width: Annotated[int, Option(min=2, help="Features in a row.")] = 384) -> None:
    rng = np.random.default_rng(0)
    place = {"latitude": rng.uniform(25, 50, rows), "longitude": rng.uniform(-125, -70, rows)}
    features = rng.standard_normal((rows, width), dtype=np.float32)
    features[:, : max(2, width // 20)] += ((place["longitude"] + 97) / 30)[:, None]
    with measured() as usage:
        chosen = select_unbiased(features, place)
    print(f"{rows:,} rows of {width} features: {usage.seconds:.1f} s, {usage.gigabytes:.2f} GB at peak")
    print(f"Dependence: {chosen.dependence_before:.2f} before, {chosen.dependence_after:.2f} after")


if __name__ == "__main__":
    run(app)
