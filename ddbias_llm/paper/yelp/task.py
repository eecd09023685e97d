"""A built task: its prompt, its table on disk, its training, clean and test rows, and further clean sets."""

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import scale

from ddbias_llm.correction.selection import select_unbiased
from ddbias_llm.data.files import replacing
from ddbias_llm.data.tables import read_table
from ddbias_llm.errors import InputError, check_choice, first_line
from ddbias_llm.paper.yelp.aspects import ASPECTS, SCORES
from ddbias_llm.scorers.prompts import PromptSettings

# The model reads deciles: one digit each, and alike informative whatever range a score takes. Percentages need twice
# the tokens, and a small model is slow to learn their sizes. For the same reason it writes popularity in tens.
DECILES = tuple(f"{score}_decile" for score in SCORES)
_PROFILE = " ".join(f"{aspect} +{{{aspect}_pos_decile}} -{{{aspect}_neg_decile}}" for aspect in ASPECTS)
TASKS = {
    "rpi": PromptSettings(_PROFILE + "\nPopularity: ", scale=(0, 10), label_range=(0, 100)),
    "ror": PromptSettings(_PROFILE + "\nStars: ", scale=(1, 5)),
}
LOCATION = ["latitude", "longitude"]
SIZES = (15, 30, 60)
TEST_SHARE = 0.2
BALANCED_SHARE = 0.25  # of the test rows
MIN_RESTAURANTS = 100
CANDIDATES = 3 * SIZES[-1]  # from which the selector chooses each further clean set

# The terms of a restaurant's hidden appeal, and the share that a biased sample keeps.
LOCATION_WEIGHT = 0.5
NOISE_WEIGHT = 0.5
KEPT_SHARE = 0.5

_CARD_MARK = "Built by ddbias-llm"


@dataclass(frozen=True)
class YelpTask:
    """A task's prompt and its restaurants.

    `clean` is ranked, best first. `balanced` is the part of `test` whose scores are independent of location.
    """

    name: str
    settings: PromptSettings
    train: pd.DataFrame
    clean: pd.DataFrame
    test: pd.DataFrame
    balanced: pd.DataFrame
    dependence: tuple[float, float]  # before and after choosing the clean rows
    biased: bool = False  # whether `train` is a biased sample

    @property
    def variant(self) -> str:
        """The name under which its models and results are kept."""
        return f"{self.name}-biased" if self.biased else self.name

    @property
    def unseen(self) -> pd.DataFrame:
        """The restaurants that no model of this task is trained on."""
        return pd.concat([self.clean, self.test])


def as_profile(deciles: Sequence[str]) -> str:
    """Write a restaurant's `DECILES` as the model knows them, in a third of the tokens that their names would take."""
    return _PROFILE.format_map(dict(zip(DECILES, deciles, strict=True)))


def load_task(name: str, folder: Path, *, biased: bool = False) -> YelpTask:
    """Read a built table and divide it. With `biased`, only the training rows are a biased sample."""
    check_choice("task", name, TASKS)
    path = folder / name / "data.parquet"
    if not path.is_file():
        raise InputError(f"{folder} has no {name} table; `ddbias yelp build` writes it, or says why it cannot.")
    try:
        table = pd.read_parquet(path, columns=["business_id", *SCORES, *DECILES, *LOCATION, "categories", "label"])
    except ValueError as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); run `ddbias yelp build` again.") from error
    if len(table) < MIN_RESTAURANTS:
        raise InputError(
            f"The {name} table has {len(table)} restaurants, and the task needs {MIN_RESTAURANTS} or more."
        )
    table = table.set_index("business_id")
    split = _kept_split(table, folder / "cache")
    parts = {part: table.iloc[split[part]] for part in ("train", "clean", "test", "balanced")}
    if biased:
        parts["train"] = biased_sample(parts["train"])
    return YelpTask(name, TASKS[name], **parts, dependence=tuple(split["dependence"]), biased=biased)


def _kept_split(table: pd.DataFrame, folder: Path) -> dict[str, np.ndarray]:
    """Return the positions of each part's rows, which are found once and then kept in the `folder`.

    Another version of a library might split otherwise, and a model would then be judged on rows that it was trained on.
    """
    key = json.dumps(["split", list(table.index), table[[*SCORES, *LOCATION]].to_numpy().tolist()])
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz"
    if not path.exists():
        folder.mkdir(exist_ok=True)
        with replacing(path) as draft:
            np.savez(draft, **_split(table))
    with np.load(path) as kept:
        return dict(kept)


def _split(table: pd.DataFrame) -> dict[str, Any]:
    test, rest = np.split(np.random.default_rng(0).permutation(len(table)), [round(TEST_SHARE * len(table))])
    scores, places = table[list(SCORES)], table[LOCATION]
    clean = select_unbiased(scores.iloc[rest], places.iloc[rest], SIZES[-1])
    balanced = select_unbiased(scores.iloc[test], places.iloc[test], round(BALANCED_SHARE * len(test)))
    return {
        "train": np.delete(rest, clean.indices),
        "clean": rest[clean.indices],
        "test": test,
        "balanced": test[balanced.indices],
        "dependence": np.array([clean.dependence_before, clean.dependence_after]),
    }


def biased_sample(restaurants: pd.DataFrame) -> pd.DataFrame:
    """Return the restaurants with the most hidden appeal, in their order. The same table gives the same sample.

    Think of a list from which unappealing restaurants have dropped out. A restaurant's hidden appeal is

        appeal = label + 0.5 * latitude + 0.5 * noise,

    with each term in standard deviations, and the half with the most appeal stays, with its real texts and labels. A
    model that learns from that half overrates restaurants, and most of all those with poor reviews. This is selection
    bias in the sense of Heckman (1979), "Sample selection bias as a specification error".
    """
    noise = np.random.default_rng(0).normal(size=len(restaurants))
    label, latitude = scale(restaurants[["label", "latitude"]]).T
    appeal = label + LOCATION_WEIGHT * latitude + NOISE_WEIGHT * noise
    return restaurants[appeal > np.quantile(appeal, 1 - KEPT_SHARE)]


def selected_sets(task: YelpTask, count: int) -> list[pd.DataFrame]:
    """Return the task's own clean set, and further ones that the selector chooses from random unseen restaurants.

    With several sets, a result does not rest on a lucky or an unlucky one. Each is ranked, best first. No restaurant
    in them was trained on, but some are test restaurants.
    """
    size = SIZES[-1]
    candidates = min(CANDIDATES, (size + len(task.unseen)) // 2)  # fewer than all, or every set would be the same
    sets = [task.clean]
    for seed in range(1, count):
        pool = task.unseen.sample(candidates, random_state=np.random.default_rng(seed))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The table shows how good the sets are.
            chosen = select_unbiased(pool[list(SCORES)], pool[LOCATION], size)
        sets.append(pool.iloc[chosen.indices])
    return sets


def random_sets(task: YelpTask, count: int) -> list[pd.DataFrame]:
    """Return random sets of unseen restaurants. The first has no test restaurant, so each of those is scored."""
    first = task.clean.sample(frac=1, random_state=np.random.default_rng(0))
    return [
        first,
        *(task.unseen.sample(SIZES[-1], random_state=np.random.default_rng(seed)) for seed in range(1, count)),
    ]


def save_tables(tables: Mapping[str, pd.DataFrame], folder: Path) -> None:
    """Write the tables in the layout of a Hub dataset, with each task as a configuration."""
    for task in TASKS:
        path = folder / task / "data.parquet"
        if task in tables:
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as draft:
                tables[task].to_parquet(draft, index=False)
        else:
            path.unlink(missing_ok=True)  # an earlier build's, which no longer matches the other table
    card = folder / "README.md"
    if not card.exists() or _CARD_MARK.encode() in card.read_bytes():
        configs = "".join(f"- config_name: {task}\n  data_files: {task}/data.parquet\n" for task in tables)
        terms = "from the Yelp Open Dataset, whose terms apply to these tables too: do not redistribute them."
        card.write_text(f"---\nconfigs:\n{configs}---\n{_CARD_MARK} {terms}\n", encoding="utf-8")


def read_by_business(path: Path, column: str, within: tuple[float, float]) -> pd.Series:
    """Read a user's number for each restaurant. Rows where it is empty are passed over."""
    table = read_table(path, ["business_id", column])
    numbers = table.numbers(column).dropna()
    if len(outside := numbers[~numbers.between(*within)]):
        row, number = outside.index[0], outside.iloc[0]
        raise InputError(f"{path}, row {row}: {column} is {number:g}, outside {within[0]:g} to {within[1]:g}.")
    names = table.column("business_id").str.strip()[numbers.index]
    if len(repeated := names[names.duplicated()]):
        raise InputError(f"{path}, row {repeated.index[0]}: the business_id {repeated.iloc[0]} occurs twice.")
    return numbers.set_axis(names)
