"""A judge's biases: whether it is lenient or harsh overall, and which kinds of row it overrates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from ddbias_llm.auditing.analyses.scorecard import Compared
from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.findings import Finding
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.agreement import Estimate, draw_measures, estimate_of
from ddbias_llm.stats.sampling import leeway
from ddbias_llm.variance import ROUNDING, clustered_variance

# The table of biases


FALSE_FINDINGS = 0.5  # The chance of any false finding is this share of 1 - level.
# That chance is shared out so among the families that a sheet has, and evenly within each.
FAMILY_SHARES = {"length": 4, "position": 2, "system": 3, "covariate": 3, "style": 1}
SECOND_CHANCE = 0.8  # A system that was passed over is found by mistake with at most this share of 1 - level.
MIN_ROWS = 2  # on either side of a contrast
MIN_FREEDOM = 3
MAX_ROWS = 10_000  # Of more, a sample is taken.
MAX_LEVERAGE = 0.9
LEAST_NOISE = 1e-4  # of a row, as a share of what the raters' offsets add
INTERCEPT = 0  # its column in the design; each trait's is its number plus one


@dataclass(frozen=True, kw_only=True)
class Biases(Result):
    table: pd.DataFrame  # with a row for each trait
    traits: Sequence[Trait]
    leaning: Finding  # the table's first row: the judge's overall leniency, or for pairs the position
    is_leaning: bool  # whether that was found


def find_biases(rows: ScoredRows, settings: Settings) -> Biases:
    """Estimate how much the judge overrates each kind of row, by least squares on its errors in the labelled rows.

        judge's score - label = intercept + effect * trait + (effects of the traits already found) + noise

    Traits go together, as when one system writes all the long answers. So the plainest bias is named first, and another
    only if it still shows beside those: this is forward selection, with Bonferroni's limits on the p-values. A trait's
    reported effect remains its plain contrast over the whole sheet. A standard error is the larger of the classical one
    and one that is robust to groups, with residuals enlarged as in the HC3 estimator of MacKinnon and White (1985). Few
    labels may show no error at all, so it is also at least what one unseen error in the most influential row would do.

    The labels are net of the raters' offsets. What stays unknown of those is noise that the rows of one rater share, so
    with several raters the least squares are generalised ones (Aitken, 1935).

    Where a system's labels count for different numbers of its rows, the least squares are weighted so. An interval also
    allows for any labels in the rows for which no label counts.
    """
    traits = _traits_of(rows)
    regression = _ErrorRegression(traits, rows)
    selected = _select(traits, regression, settings.level)
    limits = _p_value_limits(traits, settings.level)
    contrasts = [regression.plain_contrast(number, selected) for number in range(len(traits))]
    beyond_chance = {number for number, contrast in enumerate(contrasts) if contrast.p_value <= limits[number]}
    found = {*selected, *_systems_passed_over(traits, regression, selected, beyond_chance, settings.level)}

    records = {}
    for number, trait in enumerate(traits):
        effect, standard_error, freedom = contrasts[number]
        lower, upper = effect + stdtrit(freedom, settings.tails) * standard_error + regression.leeway(number, selected)
        shows = lower * upper > 0
        if np.isnan(effect):
            code = "bias unknown"
        elif not shows:
            code = "bias not seen"
        elif number in found:
            code = "bias found"
        elif selected:
            shows_beside = regression.slope_beside(number, selected).p_value <= 1 - settings.level
            code = "bias possible" if shows_beside and number not in beyond_chance else "bias explained"
        else:
            code = "bias possible"
        finding = Finding.of(code, subject=trait.subject, effect=effect, lower=lower, upper=upper)
        records[trait.name] = effect, lower, upper, code == "bias found", finding

    first = POSITION if rows.layout.has_position else OVERALL
    if first == OVERALL:
        leniency = find_leniency(rows, settings)
        effect, lower, upper = (leniency.facts[name] for name in ("effect", "lower", "upper"))
        records[OVERALL] = effect, lower, upper, leniency.code == "leniency found", leniency
        traits = [Trait(OVERALL, "overall", Finding.of("all answers"), np.ones(len(rows))), *traits]

    table = pd.DataFrame(records.values(), list(records), ["effect", "lower", "upper", "found", "finding"])
    table = table.astype({"found": bool}).rename_axis("term").sort_values("found", ascending=False, kind="stable")
    others = table.drop(first)
    table = table.loc[[first, *others.index]]
    is_leaning = bool(table["found"].iloc[0])
    others_found = others.loc[others["found"], "finding"].tolist()
    return Biases(
        table=table,
        headline=Finding.of("biases", found=others_found, labels=len(rows.compared), is_leaning=is_leaning),
        remarks=table.loc[table["lower"] * table["upper"] > 0, "finding"].tolist(),
        traits=traits,
        leaning=table["finding"].iloc[0],
        is_leaning=is_leaning,
    )


class _Slope(NamedTuple):
    """A trait's effect on the judge's error. It is NaN where the labels cannot show it."""

    value: float = np.nan
    standard_error: float = np.nan
    freedom: int = 1

    @property
    def p_value(self) -> float:
        """The p-value of Student's two-sided test, or 1 where there is no estimate."""
        t = abs(self.value) / self.standard_error
        return float(np.nan_to_num(2 * stdtr(self.freedom, -t), nan=1))


class _ErrorRegression:
    """Regressions of the judge's errors on some of the traits, which are known by their numbers."""

    def __init__(self, traits: Sequence[Trait], rows: ScoredRows) -> None:
        compared = np.random.default_rng(0).permutation(rows.compared)[:MAX_ROWS]
        sample = np.random.default_rng(0).permutation(len(rows))[:MAX_ROWS]
        self._traits = traits
        self._errors = rows.judge_errors[compared]
        self._unseen_error = rows.unseen_error
        self._groups = pd.factorize(rows.groups[compared])[0]
        self._labelled_design = self._design(compared)
        self._sheet_design = self._design(sample)
        self._is_unknown = np.isin(sample, rows.unknown) & np.isfinite(rows.scores[sample])
        self._possible_errors = rows.scores[sample][self._is_unknown] - np.array(rows.label_range)[::-1, None]
        self._root_weights = np.sqrt(_weights_within_systems(rows)[compared])
        loadings = self._root_weights[:, None] * rows.sheet.rater_loadings[rows.positions[compared]]
        axes, deviations, _ = np.linalg.svd(loadings, full_matrices=False)
        is_felt = deviations > ROUNDING * deviations.max(initial=0)
        self._rater_axes, self._rater_deviations = axes[:, is_felt], deviations[is_felt]

    def slope_beside(self, number: int, selected: list[int]) -> _Slope:
        """Estimate a trait's slope with the `selected` traits held fixed."""
        columns = self._columns(number, selected)
        only_this = np.eye(len(columns))[len(self._columns_alone(number)) - 1]
        return self._estimate(number, columns, only_this)

    def plain_contrast(self, number: int, selected: list[int]) -> _Slope:
        """Estimate the slope that a trait has alone, over all rows of the sheet.

        That is its own slope plus a part of each selected trait's. The whole sheet shows how large those parts are,
        and better than the labelled rows could.
        """
        columns = self._columns(number, selected)
        alone = self._sheet_design[:, self._columns_alone(number)]
        parts = np.linalg.lstsq(alone, self._sheet_design[:, columns])[0][-1]
        return self._estimate(number, columns, parts)

    def leeway(self, number: int, selected: list[int]) -> Array:
        """Return by how much the rows for which no label counts could make the plain contrast lower and higher."""
        if not self._is_unknown.any():
            return np.zeros(2)
        columns = self._columns(number, selected)
        coefficients = np.linalg.lstsq(*self._weighted(columns))[0]
        expected = self._sheet_design[self._is_unknown][:, columns] @ coefficients
        influence = np.linalg.pinv(self._sheet_design[:, self._columns_alone(number)])[-1, self._is_unknown]
        return leeway(influence, *(self._possible_errors - expected))

    def _weighted(self, columns: list[int]) -> tuple[Array, Array]:
        """Return these columns of the labelled rows and their errors, ready for ordinary least squares."""
        design = self._root_weights[:, None] * self._labelled_design[:, columns]
        return self._without_shared_noise(design, self._root_weights * self._errors)

    def _design(self, rows: Indices) -> Array:
        return np.column_stack([np.ones(len(rows)), *(trait.values[rows] / trait.span for trait in self._traits)])

    def _columns_alone(self, number: int) -> list[int]:
        """Return the columns of a regression on this trait alone. A pair's position is itself the intercept."""
        return [INTERCEPT] if self._traits[number].family == "position" else [INTERCEPT, number + 1]

    def _columns(self, number: int, selected: list[int]) -> list[int]:
        """Add to those the columns of the selected traits, unless they follow from the ones before."""
        columns = self._columns_alone(number)
        for other in selected:
            if np.linalg.matrix_rank(self._labelled_design[:, [*columns, other + 1]]) > len(columns):
                columns.append(other + 1)
        return columns

    def _has_contrast(self, number: int) -> bool:
        """Say whether enough labelled rows differ in this trait from most."""
        if self._traits[number].family == "position":
            return True
        _, counts = np.unique(self._labelled_design[:, number + 1], return_counts=True)
        return counts.sum() - counts.max(initial=0) >= MIN_ROWS

    def _estimate(self, number: int, columns: list[int], weights: Array) -> _Slope:
        """Estimate a weighted sum of the coefficients of these columns."""
        residual_freedom = len(self._errors) - len(columns)
        freedom = min(residual_freedom, self._groups.max(initial=0))
        if freedom < MIN_FREEDOM or not self._has_contrast(number):
            return _Slope()

        design, errors = self._weighted(columns)
        inverse = np.linalg.pinv(design)
        influence = weights @ inverse  # of each row's error on the estimate
        residuals = errors - design @ (inverse @ errors)
        own_influence, own_residuals = influence * self._root_weights, residuals / self._root_weights
        classical_variance = own_influence @ own_influence * (own_residuals @ own_residuals) / residual_freedom

        leverage = np.einsum("ij,ji->i", design, inverse).clip(max=MAX_LEVERAGE)
        robust_variance = float(clustered_variance(influence * residuals / (1 - leverage), self._groups))

        unseen_variance = (self._unseen_error * np.abs(own_influence).max()) ** 2
        standard_error = np.sqrt(max(classical_variance, robust_variance, unseen_variance, ROUNDING**2))
        return _Slope(float(influence @ errors), float(standard_error), int(freedom))

    def _without_shared_noise(self, design: Array, errors: Array) -> tuple[Array, Array]:
        """Shrink a regression along the axes on which the raters' offsets add noise, until all axes have the same."""
        axes = self._rater_axes
        if not axes.size:
            return design, errors
        both = np.column_stack([design, errors])
        on_axes = axes.T @ both

        # The rows' own noise shows apart from those axes, if enough is left there.
        freedom = len(both) - design.shape[1]
        apart = both
        if freedom - axes.shape[1] >= MIN_FREEDOM:
            apart, freedom = both - axes @ on_axes, freedom - axes.shape[1]
        residuals = apart[:, -1] - apart[:, :-1] @ np.linalg.lstsq(apart[:, :-1], apart[:, -1], rcond=ROUNDING)[0]
        noise = max(np.sqrt(residuals @ residuals / freedom), LEAST_NOISE * self._rater_deviations.max())

        kept = noise / np.hypot(noise, self._rater_deviations)
        shrunk = both - axes @ ((1 - kept)[:, None] * on_axes)
        return shrunk[:, :-1], shrunk[:, -1]


def _weights_within_systems(rows: ScoredRows) -> Array:
    """Return the labels' weights, as multiples of what they would be if each system had been one random draw.

    The systems are traits, so their own numbers of labels need no weights, which would only cost precision.
    """
    sampling, is_labelled = rows.sampling.among(rows.positions), ~np.isnan(rows.judge_errors)
    labelled_shares = pd.Series(is_labelled).groupby(rows.strata).transform("mean").to_numpy()
    is_divided = sampling.is_part_of(rows.strata) | sampling.is_banded
    return np.where(is_divided, sampling.weights(is_labelled) * labelled_shares, sampling.factors)


def _select(traits: Sequence[Trait], regression: _ErrorRegression, level: float) -> list[int]:
    """Add the clearest trait while one passes its limit, with style last. Then drop what later ones explain."""
    limits = _p_value_limits(traits, level)
    plain = [number for number, trait in enumerate(traits) if trait.family != "style"]
    stylistic = [number for number, trait in enumerate(traits) if trait.family == "style"]
    selected: list[int] = []
    for waiting in (plain, stylistic):
        while waiting:
            shares_of_limit = [regression.slope_beside(number, selected).p_value / limits[number] for number in waiting]
            if min(shares_of_limit) > 1:
                break
            selected.append(waiting.pop(int(np.argmin(shares_of_limit))))
    for number in list(selected):
        if regression.slope_beside(number, selected).p_value > 1 - level:
            selected.remove(number)
    return selected


def _systems_passed_over(
    traits: Sequence[Trait], regression: _ErrorRegression, selected: list[int], beyond_chance: set[int], level: float
) -> Iterator[int]:
    """Give the systems whose effect is beyond chance on its own, and still shows beside the selected traits.

    Forward selection is too strict with them. Each system is set against the others, so among a few systems the first
    that is selected takes most of the next one's effect with it; and a system may differ so much in length that few
    labels cannot hold the two apart. To keep false findings rare, only the largest effect is tried beside such traits.
    """
    systems = [number for number, trait in enumerate(traits) if trait.family == "system"]
    sizes = {number: abs(regression.plain_contrast(number, selected).value) for number in beyond_chance & {*systems}}
    other_traits = [number for number in selected if number not in systems]
    for number, size in sizes.items():
        # A smaller effect does not explain a larger one.
        larger = [other for other in sizes if sizes[other] > size and not np.isclose(sizes[other], size)]
        if larger and other_traits:
            continue
        tests = max(len(systems) - 2, 1) if larger else 1
        rivals = [other for other in selected if other in larger or other in other_traits]
        if regression.slope_beside(number, rivals).p_value <= SECOND_CHANCE * (1 - level) / tests:
            yield number


def _p_value_limits(traits: Sequence[Trait], level: float) -> list[float]:
    """Share out the chance of a false finding, and return each trait's part."""
    family_sizes = Counter(trait.family for trait in traits)
    all_shares = sum(FAMILY_SHARES[family] for family in family_sizes)
    chance = FALSE_FINDINGS * (1 - level)
    return [chance * FAMILY_SHARES[trait.family] / all_shares / family_sizes[trait.family] for trait in traits]


# The traits by which a judge may be biased

Family = Literal["length", "style", "overall", "position", "system", "covariate"]

# The traits of a text, in the order in which they are listed. All but the first belong to the family "style".
TEXT_TRAITS = (
    "length",
    "copying",
    "lists",
    "formatting",
    "numbers",
    "exclamations",
    "long words",
    "long sentences",
    "varied words",
)
OVERALL, POSITION = "overall", "position"
EFFECT_QUANTILES = (0.1, 0.9)  # An amount's effect is given between these.
CLIPPING_QUANTILES = (0.01, 0.99)
MAX_LEVELS = 20  # of a covariate, that are tested
MIN_LABELS_OF_A_LEVEL = 3


class Trait(NamedTuple):
    """Something that rows have more or less of, from their text, position, system or covariates."""

    name: str  # in the table of biases
    family: Family
    subject: Finding  # the rows that have much of it, as in "overrates long answers"
    values: Array  # [rows]; for a category, whole numbers that say whether a row is in it
    span: float = 1.0  # of the values, over which an effect is given


def _traits_of(rows: ScoredRows) -> list[Trait]:
    return [*_text_traits(rows), *_position(rows), *_system_traits(rows), *_covariate_traits(rows)]


def _text_traits(rows: ScoredRows) -> Iterator[Trait]:
    for name, values in rows.text_traits.filter(TEXT_TRAITS).items():
        family: Family = "length" if name == "length" else "style"
        signed = rows.layout.trait_sign * values.to_numpy(float)
        yield from _amount(name, family, Finding.of("texts with a trait", trait=name), signed)


def _position(rows: ScoredRows) -> Iterator[Trait]:
    if rows.layout.has_position:
        yield Trait(POSITION, "position", Finding.of("second answers"), np.ones(len(rows)))


def _system_traits(rows: ScoredRows) -> Iterator[Trait]:
    """Give a trait for each system. It is 1 where a high score favours that system, and -1 for its opponent."""
    if len(rows.system_names) == 1:
        return
    for code, name in enumerate(rows.system_names):
        is_favoured = rows.systems[:, -1] == code
        is_opponent = (rows.systems[:, :-1] == code).any(1)
        values = is_favoured.astype(np.int8) - is_opponent
        yield Trait(f"system: {name}", "system", Finding.of("a system's answers", system=name), values)


def _covariate_traits(rows: ScoredRows) -> Iterator[Trait]:
    for covariate, column in rows.covariates.items():
        if column.dtype == float:
            name = f"covariate {covariate}" if covariate in (*TEXT_TRAITS, OVERALL, POSITION) else covariate
            subject = Finding.of("rows high in a covariate", covariate=covariate)
            yield from _amount(name, "covariate", subject, column.to_numpy(), keep_if_rare=True)
        else:
            yield from _levels(covariate, column, rows)


def _levels(covariate: str, column: pd.Series, rows: ScoredRows) -> Iterator[Trait]:
    """Give a trait for each of a category's commonest values among the labelled rows."""
    counts = column.iloc[rows.labelled].value_counts().drop("", errors="ignore")
    for level in counts.index[counts >= MIN_LABELS_OF_A_LEVEL][:MAX_LEVELS]:
        subject = Finding.of("rows of a level", covariate=covariate, level=level)
        yield Trait(f"{covariate}: {level}", "covariate", subject, (column == level).to_numpy(np.int8))


def _amount(name: str, family: Family, subject: Finding, values: Array, keep_if_rare: bool = False) -> Iterator[Trait]:
    """Give a trait for a number, unless most rows have the same. With `keep_if_rare`, its whole range then counts."""
    known = values[np.isfinite(values)]
    if not len(known):
        return
    low, high = np.quantile(known, EFFECT_QUANTILES)
    least, most = np.quantile(known, CLIPPING_QUANTILES)
    if low == high and keep_if_rare:
        low = least = known.min()
        high = most = known.max()
    if low < high:
        filled = np.nan_to_num(values, nan=known.mean())
        yield Trait(name, family, subject, filled.clip(least, most), high - low)


# Overall leniency

FALSE_LENIENCY = 0.15  # A fair judge is found lenient or harsh with this share of 1 - level.
MIN_GROUPS = 4


def find_leniency(rows: ScoredRows, settings: Settings) -> Finding:
    """Estimate the judge's leniency, which is the weighted mean of its errors, as `draw_measures` models it.

    The labels are net of the raters' offsets, and what stays unknown of those widens the interval. So do the rows for
    which no label counts, whose corrected scores stand in for their labels in the figure itself. Like every bias it is
    the judge's own, so the interval allows for other questions under either `over`.
    """
    compared = Compared.of(rows, is_finite=False)
    sample, span = compared.sample, np.ptp(rows.label_range)
    positions = rows.positions[compared.rows]
    scores, labels = rows.scores[compared.rows], rows.sheet.labels[positions]
    has_score = np.isfinite(scores)
    if len(np.unique(sample.groups[has_score])) < MIN_GROUPS:
        return _finding("leniency unknown", Estimate(), span)

    unknown = rows.unknown[np.isfinite(rows.scores[rows.unknown])]
    total = sample.weights[has_score].sum() + len(unknown)
    shares = sample.weights * has_score / total
    offset = float(
        shares[has_score] @ (scores - labels)[has_score] + (rows.scores - rows.corrected)[unknown].sum() / total
    )
    scores, labels, unknown_scores = map(rows.as_shares, (scores, labels, rows.scores[unknown]))
    draws = draw_measures(scores, labels, sample, compared.two_valued, settings.seed, unknown_scores)
    rater_deviation = np.linalg.norm(shares @ rows.sheet.rater_loadings[positions])
    rater_noise = np.random.default_rng([settings.seed, 1]).normal(0, rater_deviation, len(draws["offset"]))
    offsets = span * draws["offset"] + rater_noise

    estimate = estimate_of(offset, offsets, sample, settings.level)
    strict = estimate_of(offset, offsets, sample, 1 - FALSE_LENIENCY * (1 - settings.level))
    if _excludes_zero(strict, span):
        return _finding("leniency found", estimate, span)
    if rows.is_much_unknown:
        return _finding("leniency unknown", estimate._replace(value=np.nan), span)
    return _finding("leniency possible" if _excludes_zero(estimate, span) else "leniency not seen", estimate, span)


def _excludes_zero(estimate: Estimate, span: float) -> bool:
    return max(estimate.lower, -estimate.upper) > ROUNDING * span


def _finding(code: str, estimate: Estimate, span: float) -> Finding:
    return Finding.of(code, effect=estimate.value, lower=estimate.lower, upper=estimate.upper, span=span)
