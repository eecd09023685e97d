"""The paper's rivals: regressions on many confounded rows, which adjust for a stand-in of the confounder.

They follow the published outlines of DMCEE and SC (Cheng, Guo and Liu, 2022), and are not the authors' code.
"""

import numpy as np
from sklearn.decomposition import PCA, FactorAnalysis
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

from ddbias_llm.learner import Array

MAX_PROXY_DIMENSIONS = 20
PENALTIES = np.logspace(-1, 4, 11)


def plain_regression(features: Array, labels: Array, queries: Array) -> Array:
    """Predict the queries by a ridge regression that adjusts for nothing."""
    return _adjusted(features, labels, np.zeros((len(labels), 1)), queries)


def dmcee_style(features: Array, labels: Array, proxies: Array, queries: Array) -> Array:
    """Adjust for a low-dimensional code of observed `proxies`, such as location and category."""
    dimensions = min(MAX_PROXY_DIMENSIONS, proxies.shape[1], max(1, len(labels) // 10))
    return _adjusted(features, labels, PCA(dimensions, random_state=0).fit_transform(proxies), queries)


def sc_style(features: Array, labels: Array, queries: Array, factors: int = 1) -> Array:
    """Adjust for what a probabilistic factor model finds the features to have in common.

    That factor is collinear with them. Only the penalty, which they bear and it does not, hands it the shared effect;
    so a real effect of what the features share is removed along with the confounder's.
    """
    standard = StandardScaler().fit_transform(features)
    return _adjusted(features, labels, FactorAnalysis(factors, random_state=0).fit_transform(standard), queries)


def _adjusted(features: Array, labels: Array, confounder: Array, queries: Array) -> Array:
    """Fit a ridge on the features beside an unpenalised `confounder`, and predict with that averaged out."""
    scaler = StandardScaler().fit(features)
    both = np.column_stack([scaler.transform(features), labels])
    unexplained = both - LinearRegression().fit(confounder, both).predict(confounder)
    ridge = RidgeCV(PENALTIES, fit_intercept=False).fit(unexplained[:, :-1], unexplained[:, -1])
    return labels.mean() + ridge.predict(scaler.transform(queries))
