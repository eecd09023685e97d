import numpy as np
import pytest
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import KNeighborsRegressor

from ddbias_llm.correction.baselines import PENALTIES, Seen, isotonic, neighbour_mean, ridge


@pytest.mark.parametrize(("rows", "width"), [(9, 3), (30, 200), (120, 10)])
def test_the_baselines_equal_scikit_learns(rows, width):
    rng = np.random.default_rng(rows)
    features = rng.normal(size=(rows + 600, width)) + 3
    seen = Seen((features[:, 0] + rng.normal(size=len(features))).round(1), features, np.ones(len(features)))
    clean, queries = seen.take(np.arange(rows)), seen.take(np.arange(rows, len(features)))
    labels = clean.features[:, :3].sum(1) + rng.normal(size=rows)

    rising = IsotonicRegression(out_of_bounds="clip").fit(clean.values, labels)
    nearest = KNeighborsRegressor(8).fit(clean.features, labels - clean.values)
    penalised = RidgeCV(clean.features.var(0).sum() * PENALTIES).fit(clean.features, labels)
    np.testing.assert_allclose(isotonic(clean, labels, queries), rising.predict(queries.values))
    np.testing.assert_allclose(
        neighbour_mean(clean, labels, queries), queries.values + nearest.predict(queries.features)
    )
    np.testing.assert_allclose(ridge(clean, labels, queries), penalised.predict(queries.features))


def test_ridge_on_features_that_never_vary_is_the_mean():
    seen = Seen(np.zeros(5), np.ones((5, 3)), np.ones(5))
    np.testing.assert_allclose(ridge(seen, np.arange(5.0), seen), 2)
