import io

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import select_unbiased
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass")


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = tiny.DEMO.assign(id=[f"{n:04}" for n in range(72)], zip=rng.choice(["02134", "10001"], 72))
    table = table.assign(
        food=(rng.normal(size=72) + (table["zip"] == "10001")).round(2), price=rng.integers(9, size=72)
    )
    table.to_csv("pool.csv", index=False)
    table.to_csv("european.csv", index=False, sep=";", decimal=",")
    return table


@pytest.mark.parametrize("file", ["pool.csv", "european.csv"])
def test_rows_come_out_ranked_and_as_typed(ddbias, pool, file):
    status, out, err = ddbias("select", "--input", file, "--proxy", "zip", "--features", "food,price", "-k", 20)
    expected = select_unbiased(pool[["food", "price"]], pool["zip"], 20)
    assert status == 0
    assert list(pd.read_csv(io.StringIO(out), dtype=str)["id"]) == list(pool["id"][expected.indices])
    assert f"{expected.dependence_before:.2f} before" in err
    assert f"{expected.dependence_after:.2f} after" in err


def test_select_by_model_then_adjust(ddbias, pool, model_folder, make_pipe):
    ddbias(
        "select", "--input", "pool.csv", "--proxy", "zip", "--model", model_folder, "-k", 30, "--output", "clean.csv"
    )
    files = ["--clean", "clean.csv", "--input", "pool.csv", "--template", tiny.TEMPLATE, "--scale", 1, 5]
    _, out, _ = ddbias("predict", "--model", model_folder, *files, "--proxy", "zip", "--proxy-reference", "zip=02134")
    clean = pd.read_csv("clean.csv", dtype={"zip": str})
    pipe = make_pipe().fit(clean["text"], clean["label"], proxy=clean["zip"], proxy_reference="02134")
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out))["prediction"], pipe.predict(pool["text"]), atol=1e-4)


def test_features_or_a_model_are_needed(ddbias, pool):
    assert ddbias("select", "--input", "pool.csv", "--proxy", "zip") == (
        2,
        "",
        "Error: Give either --features or --model.\n",
    )
