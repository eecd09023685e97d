"""Regressions that adjust for a stand-in of the confounder, on many confounded rows.

They follow the published outlines of DMCEE and SC (Cheng, Guo and Liu, 2022), and are not the authors' code.
"""

import numpy as np
from sklearn.decomposition import PCA, FactorAnalysis
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

from ddbias_llm.core.learner import Array

MAX_PROXY_DIMENSIONS = 20
PENALTIES = np.logspace(-1, 4, 11)


def plain_regression(features: Array, labels: Array, queries: Array) -> Array:
    return _adjusted(features, labels, np.zeros((len(labels), 1)), queries)


def dmcee_style(features: Array, labels: Array, proxies: Array, queries: Array) -> Array:
    """The stand-in is a low-dimensional code of observed `proxies`, such as location and category."""
    dimensions = min(MAX_PROXY_DIMENSIONS, proxies.shape[1], max(1, len(labels) // 10))
    return _adjusted(features, labels, PCA(dimensions, random_state=0).fit_transform(proxies), queries)


def sc_style(features: Array, labels: Array, queries: Array, factors: int = 1) -> Array:
    """The stand-in is what a probabilistic factor model finds the features to have in common.

    It is collinear with the features. Only the penalty, which they bear and it does not, hands it the shared effect;
    so a real effect of what the features share is removed along with the confounder's.
    """
    standard = StandardScaler().fit_transform(features)
    return _adjusted(features, labels, FactorAnalysis(factors, random_state=0).fit_transform(standard), queries)


def _adjusted(features: Array, labels: Array, confounder: Array, queries: Array) -> Array:
    """Ridge on the features beside an unpenalised `confounder`, which predictions then average out."""
    scaler = StandardScaler().fit(features)
    both = np.column_stack([scaler.transform(features), labels])
    unexplained = both - LinearRegression().fit(confounder, both).predict(confounder)
    ridge = RidgeCV(PENALTIES, fit_intercept=False).fit(unexplained[:, :-1], unexplained[:, -1])
    return labels.mean() + ridge.predict(scaler.transform(queries))
