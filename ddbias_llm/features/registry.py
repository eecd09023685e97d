"""The featurizers that need no model. A new one is a class in a file of its own, and a line here."""

from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.columns import GivenColumns
from ddbias_llm.features.light import Light
from ddbias_llm.features.overlap import Overlap

FEATURIZERS: list[type[Featurizer]] = [
    Light,
    Overlap,
    GivenColumns,
]
