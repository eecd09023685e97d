"""python -m benchmarks.audit.arena --data FOLDER [--draws N] [--million]

Bradley-Terry ratings from a few labels, by every method on the same draws. CJE estimates means and has no
Bradley-Terry ratings, so it is not among them.
"""

import resource
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from ppi_py import ppi_logistic_pointestimate
from scipy.special import expit
from typer import Option

from ddbias_llm import audit
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.learner import Array, Flags
from ddbias_llm.stats.arena import correct_ratings
from ddbias_llm.stats.bradley_terry import ELO_PER_LOGIT, Arena, fit_ratings

TAILS = (0.05, 0.95)
SIDES = ("system_a", "system_b")
DIVERGED = 4  # A rating of so many logits is taken for a fit that ran off.
NOISE = 1.7  # A normal distribution with this deviation is close to the logistic one.
TIE_MARGIN = 0.4
POINT = 1 / ELO_PER_LOGIT  # of the Elo scale, in logits
SPREAD = 0.6  # of the simulated ratings, in logits

Source = Callable[[np.random.Generator], pd.DataFrame]  # a sheet in which every row has its label


@dataclass(frozen=True)
class Simulation:
    """Votes with ties among systems whose ratings are random. Effects are in logits."""

    correlation: float  # of the judge's noise with the labels'
    bias: float = 0  # the deviation of the judge's error in a system's rating
    slope: float = 1  # of the judge's ratings on the true ones
    length_bias: float = 0
    position_bias: float = 0
    gaming: float = 0  # by which the judge overrates the first few systems
    gamers: int = 1  # how many those are
    systems: int = 10
    rows: int = 3000

    def __call__(self, rng: np.random.Generator) -> pd.DataFrame:
        first = rng.integers(self.systems, size=self.rows)
        second = (first + rng.integers(1, self.systems, self.rows)) % self.systems
        ratings, verbosity = rng.normal(0, SPREAD, (2, self.systems))
        judged = self.slope * ratings + rng.normal(0, self.bias, self.systems)
        judged[: self.gamers] += self.gaming
        lengths = rng.normal(verbosity[second] - verbosity[first], 1)

        luck, other_luck = rng.normal(0, NOISE, (2, self.rows))
        judges_luck = self.correlation * luck + np.sqrt(1 - self.correlation**2) * other_luck
        leaning = self.length_bias * lengths + self.position_bias
        return pd.DataFrame(
            {
                "system_a": first,
                "system_b": second,
                "group": np.arange(self.rows),
                "length": lengths,
                "label": _as_votes(ratings[second] - ratings[first] + luck),
                "judge": _as_votes(judged[second] - judged[first] + judges_luck + leaning),
            }
        )


def _as_votes(margins: Array) -> Array:
    return np.select([margins > TIE_MARGIN, margins < -TIE_MARGIN], [1, 0], 0.5)


def real(path: Path, judge: str = "judge") -> Source:
    table = pd.read_parquet(path)
    codes = pd.factorize(pd.concat([table[side] for side in SIDES]))[0].reshape(2, -1)
    has_texts = "text_a" in table
    lengths = np.log1p(table["text_b"].str.len()) - np.log1p(table["text_a"].str.len()) if has_texts else 0.0
    groups = pd.factorize(table["group"])[0]
    sheet = table[["label"]].assign(system_a=codes[0], system_b=codes[1], group=groups, length=lengths)
    return lambda rng: sheet.assign(judge=table[judge])


def favouring(source: Source, logits: float) -> Source:
    """Make a judge favour a random system, which gets the first code, by turning some of its votes into wins for it."""

    def draw(rng: np.random.Generator) -> pd.DataFrame:
        table = source(rng)
        count = table[list(SIDES)].to_numpy().max() + 1
        systems = rng.permutation(count)[table[list(SIDES)].to_numpy()]
        votes, is_second = table["judge"].to_numpy(), systems[:, 1] == 0
        ratings = fit_ratings(systems, votes, np.zeros(count, int)).values
        leads = ratings[0] - ratings[systems.max(1)]  # over its opponent, in the rows that it is in
        turned_shares = 1 - expit(-leads - logits) / expit(-leads)
        is_turned = (systems.min(1) == 0) & (rng.random(len(table)) < turned_shares)
        return table.assign(system_a=systems[:, 0], system_b=systems[:, 1], judge=np.where(is_turned, is_second, votes))

    return draw


class Case(NamedTuple):
    source: Source
    label_counts: tuple[int, ...]
    has_favourite: bool = False  # whether the judge favours the first system


def cases(data: Path) -> dict[str, Case]:
    arena, pandalm = data / "arena.parquet", data / "pandalm.parquet"
    return {
        "arena, GPT-4": Case(real(arena), (100, 300, 1000)),
        "arena, Claude 3 Opus": Case(real(arena, "judge_claude_3_opus"), (100, 1000)),
        "arena, GPT-3.5": Case(real(arena, "judge_gpt_3_5"), (100, 1000)),
        "pandalm, GPT-3.5": Case(real(pandalm), (30, 100)),
        "pandalm, PandaLM-7B": Case(real(pandalm, "judge_pandalm_7b"), (100,)),
        "nothing to correct, close votes": Case(Simulation(0.97), (100,)),
        "nothing to correct, noisy votes": Case(Simulation(0.5), (100,)),
        "biased by system": Case(Simulation(0.8, bias=0.4), (100, 500)),
        "biased by length and position": Case(Simulation(0.8, length_bias=0.8, position_bias=0.5), (100,)),
        "gamed by one system": Case(Simulation(0.95, gaming=1.5), (100, 500), has_favourite=True),
        "favours one system by 150": Case(Simulation(0.8, gaming=150 * POINT), (100,), has_favourite=True),
        "favours one system by 300": Case(Simulation(0.8, gaming=300 * POINT), (100, 300), has_favourite=True),
        "favours one system by 600": Case(Simulation(0.8, gaming=600 * POINT), (100,), has_favourite=True),
        "favours two systems by 300": Case(Simulation(0.8, gaming=300 * POINT, gamers=2), (100,), has_favourite=True),
        "arena, GPT-4 favours one by 300": Case(favouring(real(arena), 300 * POINT), (100, 500), has_favourite=True),
        "nearly useless": Case(Simulation(0.2, bias=0.5, slope=0.3), (100, 500)),
    }


def try_once(source: Source, labels: int, draw: int) -> tuple[pd.DataFrame, list[Flags]]:
    """Return each method's errors, and which of our intervals cover, for the sheet and for other questions."""
    rng = np.random.default_rng([labels, draw])
    table = source(rng)
    arena = _with_labels(table, labels, rng)
    truth = _plain(arena, table["label"].to_numpy())
    of_sheet = correct_ratings(arena, other_questions=False, seed=draw)
    resample = _with_labels(_resampled(table, rng), labels, rng)
    of_questions = correct_ratings(resample, other_questions=True, seed=draw)

    estimates = {name: rival(arena) for name, rival in RIVALS.items()} | {"DDbias": of_sheet.fit.values}
    covered = [_is_covered(ratings.draws, truth) for ratings in (of_sheet, of_questions)]
    return pd.DataFrame(estimates).sub(truth, axis=0), covered


def summarise(tries: list[tuple[pd.DataFrame, list[Flags]]], has_favourite: bool) -> dict[str, str]:
    """Return each method's root mean squared error in Elo points, and how often our intervals cover."""
    errors, covered = zip(*tries, strict=True)
    error = ELO_PER_LOGIT * np.sqrt((pd.concat(errors) ** 2).mean())
    coverage = np.mean(covered, axis=0)  # [the sheet or other questions, systems]
    return error.map("{:.1f}".format).to_dict() | {
        "covers the sheet": f"{coverage[0].mean():.0%}",
        "covers other questions": f"{coverage[1].mean():.0%}",
        "covers the favourite": f"{coverage[0, 0]:.0%}, {coverage[1, 0]:.0%}" if has_favourite else "",
    }


def _with_labels(table: pd.DataFrame, labels: int, rng: np.random.Generator) -> Arena:
    systems = table[list(SIDES)].to_numpy()
    return Arena(
        system_count=systems.max() + 1,
        systems=systems,
        votes=table[["judge"]].to_numpy(),
        labels=np.where(rng.permutation(len(table)) < labels, table["label"], np.nan),
        lengths=table["length"].to_numpy(),
        groups=table["group"].to_numpy(),
        label_loadings=np.zeros((len(table), 0)),
    )


def _resampled(table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Draw as many groups as the table has, with replacement. Each draw is a group of its own."""
    count = table["group"].nunique()
    drawn = pd.DataFrame({"source": rng.integers(count, size=count), "group": np.arange(count)})
    return drawn.merge(table.rename(columns={"group": "source"}))


def _is_covered(draws: Array, truth: Array) -> Flags:
    lower, upper = np.quantile(draws, TAILS, axis=0)
    return (lower <= truth) & (truth <= upper)


def _plain(arena: Arena, outcomes: Array) -> Array:
    return fit_ratings(arena.systems, outcomes, arena.leagues).values


def _shifted(arena: Arena) -> Array:
    votes = arena.votes[:, 0]
    return _plain(arena, votes + np.nanmean(arena.labels - votes))


def _ppi(arena: Arena) -> Array:
    """Fit PPI++'s logistic regression, as AutoEval does (arXiv:2403.07008). If it diverges, the labels alone stand in.

    ppi_py's own tuning of the judge's weight inverts a matrix that is often singular with few labels. So the weight is
    worked out here, as the one that leaves the least variance in the residuals.
    """
    votes, known = arena.votes[:, 0], arena.is_labelled
    chances = expit(arena.sides @ _plain(arena, votes))[known]
    covariance = np.cov(arena.labels[known] - chances, votes[known] - chances)
    weight = np.clip(covariance[0, 1] / covariance[1, 1] * np.mean(~known), 0, 1)

    sides = arena.sides.toarray()[:, 1:]  # The first system's rating is zero.
    labelled, labels, labelled_votes = _as_wins(sides[known], arena.labels[known], votes[known])
    kinds, counts = np.unique(np.column_stack([arena.systems, votes])[~known], axis=0, return_counts=True)
    identity = np.eye(arena.system_count)[:, 1:]
    first, second = kinds[:, :2].astype(int).T
    unlabelled, other_votes = _as_wins(identity[second] - identity[first], kinds[:, 2])
    others = ppi_logistic_pointestimate(
        labelled, labels, labelled_votes, unlabelled, other_votes, lam=weight, w_unlabeled=np.tile(counts, 2)
    )
    ratings = np.r_[0, others] - np.r_[0, others].mean()
    return ratings if np.abs(ratings).max() < DIVERGED else _plain(arena, arena.labels)


def _as_wins(design: Array, *outcomes: Array) -> list[Array]:
    """Give each row twice, with a tie as one win for each side, since ppi_py takes no ties."""
    return [np.tile(design, (2, 1)), *(1.0 * np.r_[column > 0.5, column >= 0.5] for column in outcomes)]


RIVALS: dict[str, Callable[[Arena], Array]] = {
    "the judge alone": lambda arena: _plain(arena, arena.votes[:, 0]),
    "plus one shift": _shifted,
    "the labels alone": lambda arena: _plain(arena, arena.labels),
    "PPI++": _ppi,
}


def time_a_million() -> str:
    """Audit a million votes among 200 systems, of which 2,000 have labels."""
    table = Simulation(0.8, bias=0.2, systems=200, rows=10**6)(np.random.default_rng(0))
    table = table.assign(label=table["label"].where(table.index < 2000), **("s" + table[list(SIDES)].astype(str)))
    start = time.perf_counter()
    str(audit(table, text=None, system=SIDES, scale=(0, 1)))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return f"A million votes: {time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 1e6:.1f} GB."


app = new_app()


@app.command(help="Measure an audit's Bradley-Terry ratings, and print the table.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    draws: Annotated[int, Option(min=0, help="Of the labelled rows.")] = 60,
    million: Annotated[bool, Option("--million", help="Also time an audit of a million votes.")] = False,
) -> None:
    warnings.simplefilter("ignore")
    if million:
        print(time_a_million(), "\n", flush=True)
    if draws:
        rows = {
            (name, labels): summarise(
                [try_once(case.source, labels, draw) for draw in range(draws)], case.has_favourite
            )
            for name, case in cases(data).items()
            for labels in case.label_counts
        }
        print(as_markdown(pd.DataFrame(rows).T.rename_axis(["case", "labels"])))


if __name__ == "__main__":
    run(app)
