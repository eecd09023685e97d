"""Which terms a fit has: one or two for each block of features, by the block's kind."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ddbias_llm.core.additive.bases import Basis, Levels, Line, Smooth
from ddbias_llm.core.additive.links import Link
from ddbias_llm.core.additive.priors import Tuning
from ddbias_llm.core.learner import VIEW_KINDS, Array, kind_of

FIRST_PASS = "first pass"  # the name of its block
MAX_LEVELS = 200  # of one category
MAX_LEVELS_IN_ALL = 1000  # of all covariates together


class Term(NamedTuple):
    name: str  # in an explanation; several terms may share one
    block: str
    basis: Basis


def first_pass_blocks(latent: Array) -> dict[str, Array]:
    """Return the blocks that come from the first pass, in the link's latent units."""
    return {"shift": np.ones((len(latent), 1)), FIRST_PASS: latent[:, None]}


FirstPassTerms = Callable[[Array, Link, Tuning], Iterator[tuple[str, Term]]]


def free_slope(latent: Array, link: Link, tuning: Tuning, limit: float = np.inf) -> Iterator[tuple[str, Term]]:
    """Give the first pass a line, clipped at `limit` deviations, a curve, and a step at each end that it reaches."""
    yield "slope", Term("slope", FIRST_PASS, Line.of(latent, limit))
    yield "curve", Term("curve", FIRST_PASS, Smooth.of(latent, tuning.curve_width))
    for end, value in link.ends.items():
        if end in tuning.priors and (latent == value).any():
            yield end, Term("curve", FIRST_PASS, Levels(np.array([value])))


def slope_within_examples(latent: Array, link: Link, tuning: Tuning) -> Iterator[tuple[str, Term]]:
    """Give the same terms, but let the first pass keep its own slope further out than any example lies."""
    furthest = float(np.abs(Line.of(latent)(latent)).max())
    return free_slope(latent, link, tuning, furthest)


def kept_slope(latent: Array, link: Link, tuning: Tuning) -> Iterator[tuple[str, Term]]:
    """Give no terms, for labels that say nothing of how the first pass should be stretched."""
    return iter(())


def make_terms(
    blocks: Mapping[str, Array], link: Link, tuning: Tuning, first_pass_terms: FirstPassTerms
) -> Iterator[tuple[str, Term]]:
    """Give each block its terms, each with the name of its prior."""
    categories = sum(kind_of(name) == "category" for name in blocks)
    for name, block in blocks.items():
        kind = kind_of(name)
        if name == FIRST_PASS:
            yield from first_pass_terms(block, link, tuning)
        elif kind in (*VIEW_KINDS, "content"):
            yield name if name in tuning.priors else kind, Term(kind, name, Smooth.of(block, tuning.width))
        elif kind == "judges":
            yield "jury", Term("jury", name, Line.pooled(block, tuning.line_limit))
            yield kind, Term(kind, name, Line.of(block, tuning.line_limit))
        elif kind == "category":
            levels = Levels.of(block, min(MAX_LEVELS, MAX_LEVELS_IN_ALL // categories))
            yield kind, Term(_covariate(name, tuning), name, levels)
        elif kind == "number":
            yield kind, Term(_covariate(name, tuning), name, Line.of(block, tuning.line_limit))
        elif kind in ("shift", "repeats"):  # the shift is a category with one level
            yield kind, Term(kind, name, Levels.of(block, MAX_LEVELS))
        elif kind in ("group", "context"):
            yield kind, Term(kind, name, Levels.of(block, MAX_LEVELS, least_rows=2))
        elif kind == "proxy":  # it comes scaled, and a query's is zero
            width = block.shape[1]
            yield kind, Term(kind, name, Line(block.mean(0), np.ones(width), np.inf, np.eye(width)))
        else:
            yield kind, Term(kind, name, Line.of(block, tuning.line_limit))


def _covariate(block: str, tuning: Tuning) -> str:
    """Name a covariate's term after the covariate, unless a built-in term has that name."""
    name = block.partition(": ")[2]
    built_in = {*tuning.priors, "prompt"} - {"category", "number", "group"}  # Those three name no column of `explain`.
    return f"covariate {name}" if name in built_in else name
