import numpy as np
import pandas as pd
import pytest

from benchmarks.no_harm.__main__ import growth_table
from benchmarks.no_harm.protocol import simulated_case
from benchmarks.no_harm.shapes import SHAPES


@pytest.mark.parametrize("name", SHAPES)
def test_each_first_pass_is_its_labels_expected_value(name):
    first_pass, labels = SHAPES[name].draw(np.random.default_rng(0), 100_000)
    errors = pd.Series(labels - first_pass).groupby(pd.qcut(first_pass, 5, duplicates="drop"), observed=True)
    assert (errors.mean().abs() <= 4 * errors.sem()).all()
    assert SHAPES[name].scale[0] <= labels.min() and labels.max() <= SHAPES[name].scale[1]


def test_the_table_has_a_row_for_each_case_and_its_measures():
    records = [record for name in ("bell-shaped", "two-valued: even") for record in simulated_case(name, draws=1)]
    table = growth_table(pd.DataFrame(records))
    assert list(table.index) == [("bell-shaped", "RMSE"), ("bell-shaped", "MAE"), ("two-valued: even", "Brier")]
    assert list(table) == ["DDbias", "DDbias prompt", "mean shift", "affine"]
    assert table.stack().str.fullmatch(r"-?[\d.]+ / -?[\d.]+ / -?[\d.]+").all()
