"""Time `ddbias yelp build` on a generated dump, and watch the memory of all its processes.

python -m benchmarks.yelp_build [--data CEBaB-v1.1.zip]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import orjson
from typer import Option

from benchmarks.usage import measured
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.paper.cebab import load_split
from ddbias_llm.paper.yelp.simulation import simulate_dump

JOINED = 5  # CEBaB reviews make one of about 600 characters, since Yelp's are longer
OTHERS_SHARE = 0.5  # of the reviews are of businesses that are not chosen

app = new_app()


@app.command(help="Reviews a second and peak memory of the Yelp builder. The defaults are the real dump's size.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    restaurants: Annotated[int, Option(min=1)] = 6000,
    reviews: Annotated[int, Option(min=1, help="Lines of the review file.")] = 7_000_000,
) -> None:
    source = load_split("train_inclusive", data)
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch)
        simulate_dump(source, dump, restaurants, reviews_each=1)
        size = write_reviews(dump / "yelp_academic_dataset_review.json", list(source["text"]), restaurants, reviews)
        command = [sys.executable, "-m", "ddbias_llm", "yelp", "build", scratch, "--output", str(dump / "out")]
        with (
            subprocess.Popen([*command, "--restaurants", str(restaurants)], stdout=subprocess.PIPE, text=True) as build,
            measured(build.pid) as usage,
        ):
            summary = build.communicate()[0].splitlines()[-3:]
    if build.returncode:
        sys.exit(build.returncode)
    print(*summary, sep="\n")
    print(f"{reviews:,} reviews, {size / 1e9:.1f} GB: {usage.seconds:.0f} s, {reviews / usage.seconds:,.0f} a second")
    print(f"Peak resident memory, summed over the processes: {usage.gigabytes:.2f} GB")


def write_reviews(path: Path, texts: list[str], restaurants: int, count: int) -> int:
    rng = np.random.default_rng(0)
    rest = {"user_id": "u" * 22, "stars": 4, "useful": 0, "funny": 0, "cool": 0, "date": "2019-06-01 12:00:00"}
    with path.open("wb") as file:
        for start in range(0, count, 100_000):
            picks = rng.integers(len(texts), size=(min(100_000, count - start), JOINED)).tolist()
            owners = rng.integers(round(restaurants / (1 - OTHERS_SHARE)), size=len(picks)).tolist()
            for number, (owner, pick) in enumerate(zip(owners, picks, strict=True), start):
                text = " ".join([texts[index] for index in pick])
                record = {"review_id": f"{number:022}", "business_id": f"simulated-{owner:06}", **rest, "text": text}
                file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
    return path.stat().st_size


if __name__ == "__main__":
    run(app)
