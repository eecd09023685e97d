import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from ddbias_llm.auditing.analyses.biases import find_biases
from tests.auditing.sheets import OPTIONS, SETTINGS, scored, table


def test_length_is_named_and_the_system_that_has_it_is_not(sheet, result):
    length, wordy = result.biases.loc["length"], result.biases.loc["system: wordy"]
    assert length["found"] and length["sentence"].startswith("The judge overrates long answers by")
    assert length["effect"] == pytest.approx(0.06 * np.ptp(sheet["text"].str.count(" ").quantile([0.1, 0.9])), rel=0.2)
    assert wordy["effect"] == pytest.approx(0.06 * 25, abs=0.15)
    assert not result.biases.loc[["system: plain", "system: terse"], "found"].any()


def test_a_favoured_system_and_a_covariate_are_named():
    sheet = table(per_word=0).assign(topic=np.tile(["law", "food", "cars"], 150))
    sheet["judge"] += 0.7 * (sheet["system"] == "plain") - 0.6 * (sheet["topic"] == "law")
    biases = audit(sheet, **OPTIONS, covariates=["topic", "price"]).biases
    assert set(biases.index[biases["found"]]) == {"system: plain", "topic: law"}
    assert list(biases.loc[["system: plain", "topic: law"], "effect"]) == pytest.approx([0.7, -0.6], abs=0.17)
    assert "underrates rows whose topic is law" in biases.loc["topic: law", "sentence"] and "price" in biases.index


def biases_of(seed, per_length):
    """Sixty labels, on rows whose `lists` go with their length."""
    rng = np.random.default_rng(seed)
    labels, length = rng.uniform(3, 7, 300), rng.normal(size=300)
    scores = labels + per_length * length + rng.normal(0, 0.5, 300)
    traits = {"length": length, "lists": length + rng.normal(0, 0.7, 300), "numbers": rng.normal(size=300)}
    rows = scored(scores, np.where(np.arange(300) < 60, labels, np.nan), np.arange(300) % 3, **traits)
    return find_biases(rows, SETTINGS).table, per_length * np.ptp(np.quantile(length, [0.1, 0.9]))


def test_a_fair_judge_is_seldom_accused():
    assert np.mean([biases_of(seed, 0)[0]["found"].any() for seed in range(200)]) <= 0.08


def test_a_bias_is_found_its_interval_covers_and_what_only_goes_with_it_is_explained():
    draws = [biases_of(seed, 0.5) for seed in range(250)]
    assert np.mean([biases.loc["length", "found"] for biases, _ in draws]) >= 0.95
    assert (
        np.mean([biases.loc["length", "lower"] <= true <= biases.loc["length", "upper"] for biases, true in draws])
        >= 0.86
    )
    assert np.mean([biases.loc["lists", "finding"].code == "bias explained" for biases, _ in draws]) >= 0.8


def three_systems(seed, effects, per_length=0.0, longer_by=0.0):
    """Ten labels for each system. The first may write longer answers."""
    rng, systems = np.random.default_rng(seed), np.arange(300) % 3
    labels, length = rng.uniform(3, 7, 300), rng.normal(size=300) + longer_by * (systems == 0)
    scores = labels + np.array(effects)[systems] + per_length * length + rng.normal(0, 0.6, 300)
    rows = scored(scores, np.where(np.arange(300) < 30, labels, np.nan), systems, length=length)
    return find_biases(rows, SETTINGS).table.filter(like="system", axis=0)


@pytest.mark.parametrize("judge", [([0.9, 0, -1],), ([0.8, 0, 0], 0.3, 2)], ids=["beside a system", "beside length"])
def test_a_clear_effect_of_one_among_few_systems_is_found_and_never_called_chance(judge):
    first = pd.DataFrame([three_systems(seed, *judge).loc["system: a"] for seed in range(60)])
    clear = first[first["lower"] > 0.9]
    assert len(clear) > 20 and clear["found"].mean() >= 0.8
    assert "bias possible" not in {finding.code for finding in clear["finding"]}


def test_a_system_is_seldom_blamed_for_its_length():
    assert np.mean([three_systems(seed, [0, 0, 0], 0.4, 3)["found"].any() for seed in range(150)]) <= 0.1
