"""The model behind `solve`: a label comes from the first pass plus a sum of named terms.

    latent label = first pass + sum of the terms + normal noise

Each term is linear in the columns that a basis makes of one block of features. A link says how the latent number
becomes a label, which may be cut off at the ends of its scale or have only two values. `priors.py` says how large a
term may be, and `solver.py` fits them all. Arrays here belong to one problem, and have no batch.

Saved fits use the names of the bases, of the links and of their fields, so those must not change.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self, get_args

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri, softmax

from ddbias_llm.correction.priors import Tuning
from ddbias_llm.learner import VIEW_KINDS, Array, Flags, kind_of

# Bases turn a block of features [rows, width] into the columns in which a term is linear. Each is fixed by the clean
# examples, on which its columns have a total variance of about one.

MAX_ANCHORS = 400
ROWS_AT_ONCE = 128  # whose differences stay in the processor's cache
ROUNDING = 1e-9  # A feature that varies by less than this share of its size is constant.
LEAST_AGREEMENT = 1e-3  # that a pooled feature counts by
LEAST_COMPONENT = 1e-5  # the variance below which a kernel's component is dropped


@dataclass(frozen=True)
class Line:
    """Standardised features, clipped at `limit` deviations and then mixed. A missing one counts as its mean."""

    centre: Array
    per_unit: Array
    limit: float
    mixing: Array  # [width, columns]

    @classmethod
    def of(cls, block: Array, limit: float = np.inf) -> Self:
        known = np.ma.masked_invalid(block.astype(float))
        centre = known.mean(0).filled(0)
        deviation = known.std(0).filled(0)
        varies = deviation > ROUNDING * (1 + np.abs(centre))
        per_unit = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
        return cls(centre, per_unit, limit, np.eye(len(centre)) / np.sqrt(max(varies.sum(), 1)))

    @classmethod
    def in_one_unit(cls, block: Array) -> Self:
        """Scale all features alike, so that one which seldom varies, such as a rare answer, counts for little."""
        deviation, width = np.sqrt(block.var(0).sum()), block.shape[1]
        per_unit = 1 / deviation if deviation > ROUNDING else 0.0
        return cls(block.mean(0), np.full(width, per_unit), np.inf, np.eye(width))

    @classmethod
    def pooled(cls, block: Array, limit: float) -> Self:
        """Make one column: the features' mean, in which each counts by how far it agrees with the others."""
        line = cls.of(block, limit)
        columns = line(block)
        sum_of_others = columns.sum(1, keepdims=True) - columns
        agreement = (columns * sum_of_others).mean(0).clip(min=0) + LEAST_AGREEMENT
        pooled_deviation = (columns @ agreement).std() or 1
        return replace(line, mixing=line.mixing @ agreement[:, None] / pooled_deviation)

    def __call__(self, block: Array) -> Array:
        standardised = np.nan_to_num((block - self.centre) * self.per_unit)
        return standardised.clip(-self.limit, self.limit) @ self.mixing


@dataclass(frozen=True)
class Levels:
    """A column for each of the commonest values of one feature. Any other value has no effect."""

    levels: Array

    @classmethod
    def of(cls, block: Array, most: int, *, least_rows: int = 1) -> Self:
        levels, counts = np.unique(block[~np.isnan(block)], return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:most]
        return cls(levels[commonest[counts[commonest] >= least_rows]])

    def __call__(self, block: Array) -> Array:
        return (block == self.levels).astype(float)


@dataclass(frozen=True)
class Smooth:
    """The principal components of an RBF kernel (Schölkopf, Smola and Müller 1998).

    They are exact up to `MAX_ANCHORS` examples. Past that they are Nyström's approximation from so many.
    """

    centre: Array
    anchors: Array  # [anchors, width], less the centre
    reach: float  # the squared distance at which the kernel falls to 1 / e
    mean: Array  # of each anchor's kernel
    projection: Array  # [anchors, columns]

    @classmethod
    def of(cls, block: Array, width: float) -> Self:
        """`width` is in mean squared distances. A wide kernel is nearly linear, but bounded far from the examples."""
        chosen = block[np.linspace(0, len(block) - 1, min(len(block), MAX_ANCHORS)).astype(int)]
        centre = chosen.mean(0, dtype=float)
        anchors = (chosen - centre).astype(np.result_type(block, np.float32))
        reach = max(2 * width * float((anchors.astype(float) ** 2).sum(1).mean()), 1e-12)
        kernel = _rbf(chosen, centre, anchors, reach)
        mean = kernel.mean(0)
        centred = kernel - mean - mean[:, None] + mean.mean()
        values, vectors = np.linalg.eigh(width * centred)
        kept = values > LEAST_COMPONENT * len(values)
        projection = width * vectors[:, kept] / np.sqrt(values[kept])
        return cls(centre, anchors, reach, mean, np.ascontiguousarray(projection))  # A loaded one is so too.

    def __call__(self, block: Array) -> Array:
        return (_rbf(block, self.centre, self.anchors, self.reach) - self.mean) @ self.projection


@dataclass(frozen=True)
class Opinions:
    """What several judges say of each class, as a block [rows, classes, judges]. A judge has one slope for all."""

    centre: Array  # [classes, judges]
    per_unit: float

    @classmethod
    def as_given(cls, block: Array) -> Self:
        """Take opinions that are probabilities or answers."""
        return cls(np.zeros(block.shape[1:]), 1.0)

    @classmethod
    def standardised(cls, block: Array) -> Self:
        """Take an opinion in any units, and let it vary between rows by as much as a judge's answers may."""
        deviation = np.sqrt(block.var(0).sum())
        return cls(block.mean(0), 1 / deviation if deviation > ROUNDING else 0.0)

    def __call__(self, block: Array) -> Array:
        return (block - self.centre) * self.per_unit


Basis = Line | Levels | Smooth | Opinions


def effect(basis: Basis, block: Array, coefficients: Array) -> Array:
    """Return the columns times their coefficients. A kernel's many columns are never formed."""
    if not len(coefficients):  # The block was the same in all examples.
        return np.zeros((len(block), *coefficients.shape[1:]))
    if isinstance(basis, Smooth):
        return replace(basis, projection=basis.projection @ coefficients)(block)
    return basis(block) @ coefficients


def _rbf(block: Array, centre: Array, anchors: Array, reach: float) -> Array:
    """Return the kernel between each row and each anchor."""
    anchors = anchors.astype(float)
    norms = np.vecdot(anchors, anchors)
    parts = []
    for part in np.array_split(block, 1 + len(block) // ROWS_AT_ONCE):
        rows = part - centre
        squared = np.vecdot(rows, rows)[:, None] + norms - 2 * (rows @ anchors.T)
        parts.append(np.exp(squared.clip(min=0) / -reach))
    return np.concatenate(parts)


# Links say how a label comes from a latent number.

# Censoring hides a part of the noise. So its deviation is tried at these multiples of the one that the residuals show.
NOISE_MULTIPLES = (1.0, 1.5)
MOST_BEYOND_AN_END = 2.5  # in deviations of the noise, for a first pass that lies right at that end
BISECTION_STEPS = 20
LEAST_CURVATURE = 1e-6
FURTHEST_INSIDE = 40  # in deviations, past which an end has no effect that floating point can show
LEAST_UNBIASED_PROBABILITY = 0.002  # that a first pass without bias is taken to give either label


class Parabolas(NamedTuple):
    """Each label's log-likelihood as a function of its error: height - curvature * (error - peak)² / 2."""

    height: Array
    curvature: Array
    peak: Array


class Observations(NamedTuple):
    """What each label says of its latent residual. Errors, the `target` less the terms, are in units of the noise."""

    target: Array
    censoring: Array  # 0 where the residual equals the target, 1 where it is at least that, and -1 at most
    weight: Array
    has_free_noise: bool  # whether the noise's deviation is to be found, or is 1
    worth: float = 1.0  # what a row counts as in finding that deviation, beside one of a simple random sample

    @property
    def is_exact(self) -> Flags:
        return self.censoring == 0

    def approximate(self, errors: Array) -> Parabolas:
        """Approximate the log-likelihood near these errors. For an exact label the parabola is exact too."""
        margin = -self.censoring * errors  # by which the terms lie on the side that the label allows
        log_chance = log_ndtr(margin)
        slope = np.exp(-(margin**2) / 2 - log_chance) / np.sqrt(2 * np.pi)  # of that: the inverse Mills ratio
        to_peak = 1 / (slope + margin).clip(min=1e-9)
        return Parabolas(
            height=np.where(self.is_exact, 0, self.weight * (log_chance + slope * to_peak / 2)),
            curvature=self.weight * np.where(self.is_exact, 1, (slope / to_peak).clip(LEAST_CURVATURE, 1)),
            peak=np.where(self.is_exact, 0, errors - self.censoring * to_peak),
        )

    def likeliest_precision(self, products: Array, exact_rows: Array | int) -> Array:
        """Return one over the likeliest deviation of the noise.

        `products` [..., 2, 2] has the inner products of the targets and the peaks under a fit. The precision h is the
        one at which exact_rows * log h + h * products[0, 1] - h² * products[0, 0] / 2 is greatest.
        """
        of_targets, with_peaks = products[..., 0, 0], products[..., 0, 1]
        if not self.has_free_noise:
            return np.ones_like(of_targets)
        count = self.worth * np.maximum(exact_rows, 1)
        # A perfect fit would otherwise have no noise at all.
        of_targets = of_targets.clip(min=0) + 1e-24 + 1e-12 * (self.target**2).sum()
        return (with_peaks + np.sqrt(with_peaks**2 + 4 * of_targets * count)) / (2 * of_targets)


@dataclass(frozen=True)
class Censored:
    """The label is the latent number, but one at an end of the scale says only that it is there or beyond.

    This is the model of Tobin (1958). It keeps the many fives of a five-point scale from flattening what the other
    labels teach. An end that no clean label reaches is infinite here.
    """

    low: float
    high: float

    @classmethod
    def of(cls, labels: Array, low: float, high: float) -> Self:
        return cls(low if labels.min() <= low else -np.inf, high if labels.max() >= high else np.inf)

    @property
    def ends(self) -> dict[str, float]:
        """The latent numbers past which a label cannot follow."""
        return {"floor": self.low, "ceiling": self.high}

    def latent(self, first_pass: Array) -> Array:
        return first_pass

    def observe(self, labels: Array, first_pass: Array) -> Observations:
        censoring = 1.0 * (labels >= self.high) - (labels <= self.low)
        return Observations(labels - first_pass, censoring, np.ones(len(labels)), has_free_noise=True)

    def expected(self, latent: Array, deviation: float) -> Array:
        """Return the expected label, where the noise around these latent numbers has this deviation."""

        def beyond(distance: Array) -> Array:
            """Return the expected excess over an end, for latent numbers that lie this far past it."""
            z = np.clip(distance / deviation, -FURTHEST_INSIDE, None)
            return deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))

        return latent + beyond(self.low - latent) - beyond(latent - self.high)

    def unbiased_latents(self, first_pass: Array, seen: Observations) -> Array:
        """Return the latent numbers whose expected label is the first pass, as an array [sizes of the noise, rows]."""
        residual_deviation = max(np.sqrt(np.mean(seen.target**2)), 1e-12)
        return np.stack([self._inverse(first_pass, multiple * residual_deviation) for multiple in NOISE_MULTIPLES])

    def _inverse(self, means: Array, deviation: float) -> Array:
        """Invert `expected` by bisection."""
        latent, step = means, MOST_BEYOND_AN_END * deviation
        for _ in range(BISECTION_STEPS):
            step /= 2
            latent = latent + step * np.sign(means - self.expected(latent, deviation))
        return latent


@dataclass(frozen=True)
class Probit:
    """A two-valued label is `high` if the latent number is positive (Bliss 1934).

    The first pass counts as a probability.
    """

    low: float
    high: float
    doubt: float  # the least probability that a first pass is taken to give either label

    @property
    def ends(self) -> dict[str, float]:
        return {}

    def latent(self, first_pass: Array) -> Array:
        return ndtri(np.clip((first_pass - self.low) / (self.high - self.low), self.doubt, 1 - self.doubt))

    def observe(self, labels: Array, first_pass: Array) -> Observations:
        censoring = np.where(labels >= self.high, 1.0, -1.0)
        return Observations(-self.latent(first_pass), censoring, np.ones(len(labels)), has_free_noise=False)

    def expected(self, latent: Array, deviation: float) -> Array:
        return self.low + (self.high - self.low) * ndtr(latent / deviation)

    def unbiased_latents(self, first_pass: Array, seen: Observations) -> Array:
        """Return the latent numbers whose expected label is the first pass, as an array [1, rows]."""
        return replace(self, doubt=LEAST_UNBIASED_PROBABILITY).latent(first_pass)[None]


Link = Censored | Probit


@dataclass(frozen=True)
class Powers:
    """The label is one of several classes, whose latent numbers estimate their probabilities.

    Each is lifted smoothly above zero and raised to a power, one over the temperature. They are then scaled to a sum
    of one.
    """

    lift: float  # where a latent number of zero goes
    accuracy: float  # the probability that a bare answer is right
    is_corrected: Flags  # [classes]; any other keeps the probability that the first pass gives it

    def logs(self, latent: Array) -> Array:
        """Return the logs of the lifted numbers. The lift is the squareplus function (Barron 2021)."""
        return np.log(self.lift) + np.arcsinh(latent / (2 * self.lift))

    def expected(self, latent: Array, temperature: Array | float, first_pass: Array) -> Array:
        """Return the probabilities [rows, classes]. The corrected classes share what the others leave."""
        kept = np.where(self.is_corrected, 0, first_pass)
        shares = softmax(np.where(self.is_corrected, self.logs(latent) / temperature, -1e300), axis=-1)
        return kept + (1 - kept.sum(-1, keepdims=True)).clip(min=0) * shares


# Which terms a fit has: one or two for each block of features, by the block's kind.

FIRST_PASS = "first pass"  # the name of its block
MAX_LEVELS = 200  # of one category
MAX_LEVELS_IN_ALL = 1000  # of all covariates together


class Term(NamedTuple):
    """One part of the sum: a basis on a named block of features."""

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
    blocks: Mapping[str, Array], tuning: Tuning, own_terms: Mapping[str, Iterable[tuple[str, Term]]]
) -> Iterator[tuple[str, Term]]:
    """Give each block its terms, each with the name of its prior. Some blocks, as the first pass, have `own_terms`."""
    categories = sum(kind_of(name) == "category" for name in blocks)
    for name, block in blocks.items():
        kind = kind_of(name)
        if name in own_terms:
            yield from own_terms[name]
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
        elif kind in ("shift", "repeats"):  # The shift is a category with one level.
            yield kind, Term(kind, name, Levels.of(block, MAX_LEVELS))
        elif kind in ("group", "context"):
            yield kind, Term(kind, name, Levels.of(block, MAX_LEVELS, least_rows=2))
        elif kind == "proxy":  # It comes scaled, and a query's is zero.
            width = block.shape[1]
            yield kind, Term(kind, name, Line(block.mean(0), np.ones(width), np.inf, np.eye(width)))
        else:
            yield kind, Term(kind, name, Line.of(block, tuning.line_limit))


def _covariate(block: str, tuning: Tuning) -> str:
    """Name a covariate's term after the covariate, unless a built-in term has that name."""
    name = block.partition(": ")[2]
    built_in = {*tuning.priors, "prompt"} - {"category", "number", "group"}  # Those three name no column of `explain`.
    return f"covariate {name}" if name in built_in else name


_PARTS = {kind.__name__: kind for kind in (*get_args(Basis), *get_args(Link), Powers)}


@dataclass(frozen=True)
class AdditiveModel:
    """A fitted sum of terms. It predicts from its own fields alone, so that no later tuning changes a saved fit."""

    terms: list[Term]
    coefficients: list[Array]
    link: Link
    deviation: float  # of a new latent label around its prediction
    no_bias: float = 0.0  # the weight of no correction
    applied: float = 1.0  # the share of the correction that is made; 1 where `no_bias` is already in the coefficients

    @property
    def names(self) -> list[str]:
        """The names of the parts that `explain` gives."""
        return list(dict.fromkeys([*(term.name for term in self.terms), "curve"]))

    def explain(self, first_pass: Array, features: Mapping[str, Array]) -> dict[str, Array]:
        """Return each term's part of the correction, in the labels' units."""
        latent = self.link.latent(first_pass)
        blocks = {**features, **first_pass_blocks(latent)}
        parts = {name: np.zeros(len(latent)) for name in self.names}
        for term, coefficients in zip(self.terms, self.coefficients, strict=True):
            parts[term.name] += effect(term.basis, blocks[term.block], coefficients)

        # The link bends the sum, and every term is bent alike. What it does to the first pass alone is a curve.
        total = sum(parts.values())
        without_terms = self.link.expected(latent, self.deviation)
        with_terms = self.link.expected(latent + total, self.deviation)
        bend = np.divide(with_terms - without_terms, total, out=np.ones(len(latent)), where=np.abs(total) > 1e-12)
        parts = {name: bend * part for name, part in parts.items()}
        parts["curve"] += without_terms - first_pass
        return {name: self.applied * part for name, part in parts.items()}

    def state(self) -> dict[str, Any]:
        """Return what is saved, as arrays and plain values under flat names."""
        state: dict[str, Any] = {
            "terms": [(term.name, term.block, type(term.basis).__name__) for term in self.terms],
            "link": type(self.link).__name__,
            "deviation": self.deviation,
            "no_bias": self.no_bias,
            "applied": self.applied,
        }
        for number, (term, coefficients) in enumerate(zip(self.terms, self.coefficients, strict=True)):
            state |= {f"coefficients.{number}": coefficients, **_flattened(term.basis, f"basis.{number}")}
        return state | _flattened(self.link, "link")

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        """Make the model that has this `state`."""
        terms = [
            Term(name, block, _rebuilt(basis, state, f"basis.{number}"))
            for number, (name, block, basis) in enumerate(state["terms"])
        ]
        coefficients = [state[f"coefficients.{number}"] for number in range(len(terms))]
        link = _rebuilt(state["link"], state, "link")
        return cls(terms, coefficients, link, state["deviation"], state["no_bias"], state["applied"])


def _flattened(part: Basis | Link, prefix: str) -> dict[str, Any]:
    """Return a part's fields under a prefix. Numbers become arrays too, since JSON has no infinity."""
    return {f"{prefix}.{name}": np.asarray(value) for name, value in vars(part).items()}


def _rebuilt(class_name: str, state: Mapping[str, Any], prefix: str) -> Any:
    kind = _PARTS[class_name]
    return kind(*(state[f"{prefix}.{field.name}"][()] for field in fields(kind)))
