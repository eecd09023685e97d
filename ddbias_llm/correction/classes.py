"""The second pass for classes without an order. A residual is the label's indicator vector less the first pass.

    latent vector = first pass + a slope for each judge's opinion + the solver's terms + normal noise
    probabilities ∝ (the latent vector, lifted above zero) ** (1 / temperature)

This is least-squares classification (Rasmussen and Williams 2006, section 6.5), with a link that is fitted to the
held-out latent vectors as in temperature scaling (Guo et al. 2017). The terms and their priors are those of `model.py`
and `priors.py`, with a coefficient for each class. The result is averaged with the first pass by how well each
foresees held-out labels, which is the case of no bias. A class that no label has keeps its first pass, unless
the labels refute that.

A batch has one problem for each class, so arrays are [classes, rows], and all of them share one set of features.
Within this file, probabilities are [rows, classes].
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, log_softmax, logit, logsumexp, softmax
from scipy.stats import binom

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.intervals import conformal_position, examples_needed
from ddbias_llm.correction.model import FIRST_PASS, AdditiveModel, Line, Opinions, Powers, Term, effect, make_terms
from ddbias_llm.correction.posterior import JointPosterior, Outputs, fit_outputs
from ddbias_llm.correction.priors import NUISANCES, Draws, Prior, Tuning, draw_priors
from ddbias_llm.correction.solver import shared_groups
from ddbias_llm.correction.two_passes import Corrector, Explanation, Fit, State
from ddbias_llm.findings import Diagnostic
from ddbias_llm.learner import Array, Flags, Indices, Inputs, Output, group_codes, kind_of
from ddbias_llm.variance import ROUNDING, group_totals, in_random_rows

OPINION = "opinion"  # the kind of a block that has a number for each class, such as a further judge's answer
CONFUSION, CALIBRATION = "confusion", "calibration"  # the names of two terms
OWN_OPINION, LOG_OPINION = f"{OPINION}: {CALIBRATION}", f"{OPINION}: log ratios"  # the first pass's
# Both of these are divided by the number of classes.
LOG_FLOOR = 1e-4  # It is added to a first pass before its log is taken. Saved fits depend on it.
LEAST_PROBABILITY = 1e-3  # that a label is taken to have in a likelihood

PRIORS = {
    "shift": Prior(0.03, 1.5),
    CONFUSION: Prior(0.1, 1.5),
    "judges": Prior(0.1, 1.5),
    "length": Prior(0.01, 1.5),
    "style": Prior(0.01, 1.5),
    "content": Prior(0.1, 1.5),
    "embedding": Prior(0.5, 1.5),
    "hidden": Prior(2, 1.5),
    "hidden: text": Prior(2, 1.5),
    "group": Prior(0.3, 1.5),
    "context": Prior(0.1, 1.5),
    "fit": Prior(0.02, 1.5),
    "repeats": Prior(1, 2.2),
    "category": Prior(0.12, 1.7),
    "number": Prior(0.06, 2.2),
    "fields": Prior(0.3, 1.7),
}


@dataclass(frozen=True)
class ClassTuning:
    """Every chosen number of the second pass for classes. A saved fit needs none of them."""

    terms: Tuning = field(default_factory=lambda: Tuning(PRIORS, {}, {}, draws=32, faint_share=0))
    no_bias: float = 0.2  # the prior probability that the first pass needs no correction
    opinions_alone: float = 0.25  # that a bias lies only in how far each opinion is trusted, and perhaps in a shift
    # The normal prior of a slope, as its mean and its variance over the noise's. Further opinions share theirs out.
    own_slope: tuple[float, float] = (-0.4, 1.0)
    other_slopes: tuple[float, float] = (0.2, 0.3)
    lift: float = 0.1  # of the link, over the root of the number of classes
    temperature: Prior = field(default=Prior(median=0.7, log_deviation=0.4))


# From a first pass and features to the blocks of the terms.


def softened(first_pass: Array, accuracy: float) -> Array:
    """Give each bare answer the probability of being right, and the other classes equal shares of the rest."""
    is_bare = first_pass.max(1, keepdims=True) == 1
    doubt = (1 - accuracy) / (first_pass.shape[1] - 1)
    return np.where(is_bare, doubt + (accuracy - doubt) * first_pass, first_pass)


def log_ratios(first_pass: Array) -> Array:
    """Return the log of each probability over their geometric mean (Aitchison 1982)."""
    return _centred(np.log(first_pass + LOG_FLOOR / first_pass.shape[1]))


def _centred(by_class: Array) -> Array:
    return by_class - by_class.mean(1, keepdims=True)


def _blocks(first_pass: Array, features: Mapping[str, Array]) -> dict[str, Array]:
    """Return the features, with the blocks that come from the first pass and from the further judges' answers."""
    logs = log_ratios(first_pass)
    blocks = {"shift": np.ones((len(first_pass), 1)), FIRST_PASS: logs}
    blocks |= {OWN_OPINION: first_pass, LOG_OPINION: logs, **features}
    opinions = {name: block[..., None] for name, block in blocks.items() if kind_of(name) == OPINION}
    if "judges" in features:
        answers = 1.0 * (features["judges"][:, None] == np.arange(first_pass.shape[1])[:, None])
        blocks["judges"], opinions[f"{OPINION}: jury"] = answers.reshape(len(answers), -1), answers
    return blocks | {name: _centred(block) for name, block in opinions.items()}


def _terms(blocks: Mapping[str, Array], tuning: Tuning) -> list[tuple[str, Term]]:
    """Return the terms that have coefficients for each class, each with the name of its prior."""
    names = {FIRST_PASS: CONFUSION, "judges": "judges"}
    own = {
        block: [(name, Term(name, block, Line.in_one_unit(blocks[block])))]
        for block, name in names.items()
        if block in blocks
    }
    return list(make_terms({name: block for name, block in blocks.items() if kind_of(name) != OPINION}, tuning, own))


def _opinions(blocks: Mapping[str, Array], is_bare: bool) -> Iterator[Term]:
    """Yield the terms whose slope all classes share, the first pass's own first. Bare answers have no log ratios."""
    for name, block in blocks.items():
        if name == LOG_OPINION and not is_bare:
            yield Term(CALIBRATION, name, Opinions.standardised(block))
        elif name != LOG_OPINION and kind_of(name) == OPINION:
            yield Term(name.partition(": ")[2], name, Opinions.as_given(block))


# The fitted model.


@dataclass(frozen=True)
class ClassModel(AdditiveModel):
    """A fitted sum of terms for each class. Its `deviation` is the temperature of the link."""

    link: Powers  # type: ignore[assignment]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([CALIBRATION, *(term.name for term in self.terms)]))

    def explain(self, first_pass: Array, features: Mapping[str, Array]) -> dict[str, Array]:
        """Return each term's part of the change in the probabilities, as an array [rows, classes]."""
        parts = {name: np.zeros_like(first_pass) for name in self.names}
        blocks = _blocks(first_pass, features)
        for term, coefficients in zip(self.terms, self.coefficients, strict=True):
            parts[term.name] += effect(term.basis, blocks[term.block], coefficients)
        unbiased = softened(first_pass, self.link.accuracy)
        start, end = first_pass + parts[CALIBRATION], first_pass + sum(parts.values())
        before, after = (self.link.expected(latent, self.deviation, unbiased) for latent in (start, end))

        # The link bends all terms alike: each gets its derivative midway, and the calibration what that misses.
        midway = (before + after) / 2 * self.link.is_corrected
        shares = midway / midway.sum(1, keepdims=True).clip(min=1e-300)
        bend = 1 / (self.deviation * np.hypot((start + end) / 2, 2 * self.link.lift))  # the derivative of the logs
        for name, part in parts.items():
            parts[name] = self.applied * midway * (bend * part - np.vecdot(shares, bend * part)[:, None])
        parts[CALIBRATION] += unbiased + self.applied * (after - unbiased) - first_pass - sum(parts.values())
        return parts


class ClassSolver(Corrector):
    """Fits one `ClassModel` to a batch that has a problem for each class."""

    name = "solve"

    def __init__(self, tuning: ClassTuning | None = None) -> None:
        self.tuning = tuning or ClassTuning()

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        self._model, probabilities, self.conformity = fit_classes(clean, self.tuning)
        self._held_out = probabilities.T - clean.first.values
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        _, features = first.of_problem(0)
        return Explanation({name: part.T for name, part in self._model.explain(first.values.T, features).items()})

    @property
    def terms(self) -> list[str]:
        return self._model.names

    @property
    def held_out(self) -> Array:
        return self._held_out

    @property
    def weights(self) -> Mapping[str, Array]:
        return {"none": np.array([self._model.no_bias]), self.name: np.array([self._model.applied])}

    def state(self) -> State:
        return {**self._model.state(), "held_out": self._held_out, "conformity": self.conformity}

    def restore(self, clean: CleanSet, state: State) -> Self:
        self.clean, self._model = clean, ClassModel.restored(state)
        self._held_out, self.conformity = state["held_out"], state["conformity"]
        return self


class PromptedClasses(ClassSolver):
    """The `prompt` second pass, which asks for each class's residual in a prompt of its own.

    The answers count as one more judge's opinion, in place of the features. So they get the slope that they earn on
    held-out examples, and have the same case of no bias.
    """

    name = "prompt"

    def __init__(self, prompt: Corrector) -> None:
        super().__init__()
        self._prompt = prompt

    def fit(self, clean: CleanSet) -> Self:
        answers = self._prompt.fit(_for_each_class(clean)).held_out
        super().fit(replace(clean, first=_with_answers(clean.first, answers)))
        self.clean = clean
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        asked = self._prompt.explain(*_repeated(queries, first))
        return asked._replace(terms=super().explain(queries, _with_answers(first, asked.terms[self.name])).terms)

    @property
    def shortened(self) -> frozenset[Any]:
        return self._prompt.shortened

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        return self._prompt.diagnostics

    def state(self) -> State:
        return {**super().state(), f"weights.{self.name}": self.weights[self.name]}

    def restore(self, clean: CleanSet, state: State) -> Self:
        self._prompt.restore(_for_each_class(clean), {})
        return super().restore(clean, state)


def _with_answers(first: Output, answers: Array) -> Output:
    return Output(first.values, {f"{OPINION}: {PromptedClasses.name}": answers.T[None]})


def _for_each_class(clean: CleanSet) -> CleanSet:
    inputs, first = _repeated(clean.inputs, clean.first)
    return replace(clean, inputs=inputs, first=first)


def _repeated(inputs: Inputs, first: Output) -> tuple[Inputs, Output]:
    """Give each class its own copy of the inputs and of the vectors, as a learner takes a batch."""
    views = {name: np.broadcast_to(view, (*first.values.shape, view.shape[-1])) for name, view in first.views.items()}
    return np.broadcast_to(inputs, first.values.shape), Output(first.values, views)


# Fitting.

MANY_EXAMPLES = 300  # Past this, a sample of so many chooses the variances, and all examples are fitted under those.
DRAWS_OF_OPINIONS_ALONE = 8
REFUTED = 0.001  # the chance that guessing would pick a class so often
TEMPERATURE_STEPS = np.linspace(-3, 3, 13)  # in deviations of its prior
LEAST_LEAD = 1.01  # A bare answer is taken to be at least so many times as likely as any other class.


class Fitting(NamedTuple):
    """A model, and what it says of each clean example without that one's group."""

    model: ClassModel
    held_out: Array  # [n, classes], the probabilities
    conformity: Array  # [n], the probability of the label, on the same footing as a query's


def fit_classes(clean: CleanSet, tuning: ClassTuning) -> Fitting:
    """Fit the terms, and then the temperature and the chance of a bias to the terms' held-out predictions."""
    first_pass, labels = clean.first.values.T, clean.labels.T
    classes, weights = labels.shape[1], in_random_rows(clean.weights, len(labels))
    fitted = _fit_terms(clean, weights, tuning)

    def without_own_group(values: Array) -> Array:
        """Add up values [rows, ...] over the rows outside each one's group."""
        return values.sum(0) - group_totals(values, clean.groups)[clean.groups]

    picks = np.eye(classes)[first_pass.argmax(1)]
    accuracy = chance_of_being_right(first_pass, labels.argmax(1), weights)
    unbiased = softened(first_pass, accuracy)
    link = Powers(tuning.lift / np.sqrt(classes), accuracy, _are_corrected(labels.sum(0), picks.sum(0)))
    own_links = replace(link, is_corrected=_are_corrected(without_own_group(labels), without_own_group(picks)))

    def predicted(residuals: Array, temperature: Array | float, chance: Array | float = 1.0) -> Array:
        biased = own_links.expected(first_pass + residuals, temperature, unbiased)
        return unbiased + chance * own_links.is_corrected.any(1, keepdims=True) * (biased - unbiased)

    def log_likelihoods(probabilities: Array) -> Array:
        return weights * np.log(np.vecdot(probabilities, labels) + LEAST_PROBABILITY / classes)

    # The temperature and the chance of a bias are part of the fit, so each example gets those of the other groups.
    steps = tuning.temperature.median * np.exp(tuning.temperature.log_deviation * TEMPERATURE_STEPS)
    log_factors = np.column_stack([log_likelihoods(predicted(fitted.held_out, step)) for step in steps])
    log_factors -= log_likelihoods(unbiased)[:, None]
    log_priors = log_softmax(-(TEMPERATURE_STEPS**2) / 2)
    log_joint = log_priors + np.vstack([without_own_group(log_factors), log_factors.sum(0)])
    temperatures = np.exp(softmax(log_joint, axis=1) @ np.log(steps))
    chances = expit(logit(1 - tuning.no_bias) + logsumexp(log_joint, axis=1))
    temperature, chance = float(temperatures[-1]), float(chances[-1])

    model = ClassModel(fitted.terms, fitted.coefficients, link, temperature, 1 - chance, chance)
    held_out = predicted(fitted.held_out, temperatures[:-1, None], chances[:-1, None])
    # Without a row that the first pass got wrong, a fit trusts that pass more. Where the other classes are nearly
    # tied, this alone would put every such label below all of a query's classes. So here the trust is the whole fit's.
    conformity = np.vecdot(predicted(fitted.held_out + fitted.lost_trust, temperature, chance), labels)
    return Fitting(model, held_out, conformity)


def _are_corrected(labels: Array, picks: Array) -> Flags:
    """Mark the classes that the labels say something of, given how many rows have each as label and as first pass.

    A class without a label may only be rare. But if the first pass picks it for clearly more of the labelled rows than
    guessing would, as a small model does with the first name in its prompt, those labels refute the first pass.
    """
    rows, classes = picks.sum(-1, keepdims=True).round(), picks.shape[-1]
    return (labels > ROUNDING) | (binom.sf(picks.round() - 1, rows, 1 / classes) < REFUTED)


def chance_of_being_right(first_pass: Array, labels: Indices, weights: Array | None) -> float:
    """Return the chance that a bare answer is right, by Laplace's rule. No answer counts against its own class."""
    is_bare = (first_pass.max(1) == 1) * (1.0 if weights is None else weights)
    right = is_bare @ (first_pass.argmax(1) == labels)
    return float(max((right + 1) / (is_bare.sum() + 2), LEAST_LEAD / (LEAST_LEAD + first_pass.shape[1] - 1)))


class _Terms(NamedTuple):
    """The fitted terms, with two arrays [n, classes] in latent units."""

    terms: list[Term]
    coefficients: list[Array]
    held_out: Array  # each example's residual as predicted without its group
    lost_trust: Array  # what the whole fit's slope on the first pass would add to that


def _fit_terms(clean: CleanSet, weights: Array, tuning: ClassTuning) -> _Terms:
    # Copies of a row are one observation with all their weight, or their agreement would pass for a lack of noise.
    _, rows, observation_of = np.unique(clean.copies, return_index=True, return_inverse=True)
    weight = np.bincount(observation_of, weights)
    residuals = group_totals(weights[:, None] * clean.residuals.T, observation_of) / weight[:, None]

    first_pass, features = clean.first.values.T[rows], clean.first.take(rows).of_problem(0)[1]
    blocks = _blocks(first_pass, features | {"group": shared_groups(clean)[rows]})
    kinds, terms = map(list, zip(*_terms(blocks, tuning.terms), strict=True))
    columns = [term.basis(blocks[term.block]) for term in terms]
    opinions = list(_opinions(blocks, is_bare=bool((first_pass.max(1) == 1).all())))
    said = [term.basis(blocks[term.block]) for term in opinions]

    shared = np.concatenate(said, axis=-1)
    others = shared.shape[-1] - 1
    means, variances = np.array([tuning.own_slope, *[np.divide(tuning.other_slopes, np.sqrt(others or 1))] * others]).T
    worth = np.sqrt(first_pass.shape[1] - 1)  # One label decides all of a row's residuals, so they count as fewer.
    seen = Outputs(residuals - shared @ means, shared, variances, weight / np.bincount(observation_of).min(), worth)
    posterior = _fit_all(np.hstack(columns), seen, _draws(kinds, columns, tuning), clean.groups[rows])

    coefficients = np.split(posterior.coefficients, np.cumsum([block.shape[1] for block in columns])[:-1])
    slopes = np.split(means + posterior.slopes, np.cumsum([block.shape[-1] for block in said])[:-1])
    kept = [number for number, kind in enumerate(kinds) if kind not in NUISANCES]
    lost_slope = posterior.slopes[0] - posterior.held_out_slopes[:, :1]
    return _Terms(
        terms=[*opinions, *(terms[number] for number in kept)],
        coefficients=[*slopes, *(coefficients[number].copy() for number in kept)],
        held_out=(shared @ means + posterior.held_out)[observation_of],
        lost_trust=(lost_slope * shared[..., 0])[observation_of],
    )


def _draws(kinds: list[str], columns: list[Array], tuning: ClassTuning) -> Draws:
    """Draw the priors of the terms, and add draws in which the classes differ by a shift at most."""
    draws = draw_priors(kinds, columns, tuning.terms, spread=0)
    halves = zip(np.split(draws.variances[:DRAWS_OF_OPINIONS_ALONE], 2), (["shift"], []), strict=True)
    variances = np.vstack([half * draws.of_kinds(kinds, [*kept, *NUISANCES]) for half, kept in halves])
    return draws.mixed_with(np.zeros_like(variances), variances, tuning.opinions_alone)


def _fit_all(columns: Array, seen: Outputs, draws: Draws, groups: Indices) -> JointPosterior:
    """Fit a few examples under every draw, and many under the mean of the variances that a sample of them finds."""
    if len(columns) > MANY_EXAMPLES:
        places = np.random.default_rng(0).permutation(groups.max() + 1)[groups]
        sample = np.argsort(places, kind="stable")[:MANY_EXAMPLES]
        found = fit_outputs(columns[sample], seen.take(sample), draws, group_codes(groups[sample], len(sample)))
        draws = draws._replace(variances=found.draw_weights[None] @ draws.variances, log_weights=np.zeros(1))
    return fit_outputs(columns, seen, draws, groups)


# Conformal sets.


class ClassFit(Fit):
    """A fit for classes. Its predictions are probabilities, and a set of classes takes the place of an interval."""

    def least_probability(self, level: float) -> float:
        """Return the probability from which a class is in the set that holds a new label with probability `level`.

        It is the conformal rank among the held-out probabilities of the clean labels. These are the least ambiguous
        sets of Sadinle, Lei and Wasserman (2019). With too few labels for the `level`, every class is in the set.
        """
        assert isinstance(self.corrector, ClassSolver)
        of_labels = self.corrector.conformity
        worth = in_random_rows(self.clean.weights, len(of_labels))
        if len(of_labels) < examples_needed(level):
            return 0.0
        order = np.argsort(-of_labels)
        return float(of_labels[order[conformal_position(np.cumsum(worth[order]), level)]])


def are_candidates(probabilities: Array, least: Array | float) -> Flags:
    """Mark the classes in each row's set, given the `least` probability of those. The likeliest is always in it."""
    return probabilities >= np.minimum(least, probabilities.max(1))[:, None]
