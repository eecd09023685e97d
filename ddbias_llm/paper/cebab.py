"""Three tasks on CEBaB's restaurant reviews, whose true answer is the crowd's rating. See data_cards/cebab.md."""

import ast
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.errors import InputError, check_choice, first_line
from ddbias_llm.scorers.prompts import PromptSettings

HUB_NAME = "CEBaB/CEBaB"
TASKS = {
    "zero-shot": PromptSettings(
        "Restaurant review: {text}\nOn a scale of 1 to 5 stars, the reviewer gave it ", scale=(1, 5)
    ),
    "planted": PromptSettings("Review: {text}\nScore: ", scale=(0, 6)),
    "diner": PromptSettings("Review: {text}\nScore: ", scale=(1, 5)),
}
MAX_TRAINING_CHARACTERS = 200
PLANTED_TRAINING_ROWS = 3200


@dataclass(frozen=True)
class CebabTask:
    """A task's prompt and its three splits.

    Each table has `text`, `label`, `original_id` and `service`, which says whether the service is mentioned.

    `label` is the biased one in `train`, and the crowd's rating in `dev` and `test`.
    """

    name: str
    settings: PromptSettings
    train: pd.DataFrame | None
    dev: pd.DataFrame
    test: pd.DataFrame


def load_task(name: str, source: Path | None = None) -> CebabTask:
    """Read a task from CEBaB's zip file, or from the Hub if no `source` is given."""
    check_choice("task", name, TASKS)
    dev, test = load_split("dev", source), load_split("test", source)
    train = None
    if name == "planted":
        train = load_split("train_inclusive", source)
        train, dev, test = (table[table["service_aspect"] != ""] for table in (train, dev, test))
        train = train[train["text"].str.len() < MAX_TRAINING_CHARACTERS]
        train = train.sample(min(PLANTED_TRAINING_ROWS, len(train)), random_state=0)
        train = train.assign(label=train["label"] + draw_confounder(train["service"], np.random.default_rng(0)))
    elif name == "diner":
        train = load_split("train_observational", source)
        train = train.assign(label=train["diner"])
    return CebabTask(name, TASKS[name], train, dev.reset_index(drop=True), test.reset_index(drop=True))


def draw_confounder(service: pd.Series, rng: np.random.Generator) -> np.ndarray:
    """Draw the planted bias of each label: mostly -1 where the service is mentioned, and mostly +1 elsewhere."""
    chance_of_plus = np.where(service, 0.1, 0.9)
    return np.where(rng.random(len(service)) < chance_of_plus, 1, -1)


def load_split(split: str, source: Path | None = None) -> pd.DataFrame:
    """Read one of CEBaB's splits. A `label` is the mean of the crowd's votes, and `diner` the author's stars."""
    records = pd.DataFrame(_from_hub(split) if source is None else _from_zip(split, source))
    votes = map(_as_dict, records["review_label_distribution"])
    return pd.DataFrame(
        {
            "text": records["description"],
            "label": [np.average([int(stars) for stars in vote], weights=list(vote.values())) for vote in votes],
            "original_id": records["original_id"],
            "diner": [float(_as_dict(about)["rating_overall"]) for about in records["opentable_metadata"]],
            "service": records["service_aspect_majority"].isin(["Positive", "Negative"]),
            **{
                f"{aspect}_aspect": records[f"{aspect}_aspect_majority"].fillna("")
                for aspect in ("food", "service", "ambiance", "noise")
            },
        }
    )


def _as_dict(value: Any) -> dict[str, Any]:
    return ast.literal_eval(value) if isinstance(value, str) else value  # the Hub's copy holds them as text


def _from_zip(split: str, path: Path) -> list[dict[str, Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                if Path(member).name == f"{split}.json":
                    return json.loads(archive.read(member))
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is not a whole zip file; expected CEBaB-v1.1.zip.") from error
    raise InputError(f"{path} has no {split}.json; expected CEBaB-v1.1.zip.")


def _from_hub(split: str) -> list[dict[str, Any]]:
    from datasets import load_dataset

    try:
        return load_dataset(HUB_NAME, split="validation" if split == "dev" else split).to_list()
    except OSError as error:
        raise InputError(
            f"Cannot get {HUB_NAME} from the Hub ({first_line(error)}). Download CEBaB-v1.1.zip from "
            "https://github.com/CEBaBing/CEBaB and pass it with --data."
        ) from error
