"""Turn a fit that is stored in format 1, 2 or 3 into one in today's format, which predicts as it did.

Nothing is fitted again, since that would move the predictions. The stored coefficients are rearranged, and the ways in
which such a fit reads its rows become ordinary `ReadingSettings`. What is computed here must never change.

A manifest in format 2 or 3 names the `method` by which its fit was made, and that may be older than the format: a fit
that was loaded and saved again kept its method. Method 1 is that of release 0.1, and method 2 that of 0.2 and 0.3.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from ddbias_llm.correction.model import FIRST_PASS, AdditiveModel, Censored, Levels, Line, Smooth, Term
from ddbias_llm.data.rows import Rows, as_inputs
from ddbias_llm.learner import Array, Flags, Output, kind_of
from ddbias_llm.pairs import Sides
from ddbias_llm.scorers.prompts import PromptSettings

Arrays = dict[str, Any]

OF_EXAMPLES = ("labels", "groups", "positions", "digests", "first_pass", "narrow")
SUSPECT_TRUST = 0.75  # Methods 2 and 3 named a label as suspect if it kept less of its weight than this.


class _Method(BaseModel):
    number: Literal[1, 2, 3]
    light: dict[str, Any] = {}
    even_noise: float = 1.0


class _Parameters(BaseModel, extra="allow"):
    """The arguments that the migration reads. The others pass through it."""

    embedder: Any
    template: str | None
    instruction: str | None
    swap: tuple[str, str] | None = None


class _Corrector(BaseModel, extra="allow"):
    """What methods 2 and 3 stored besides arrays. Each term's basis is named in a further field, such as `basis.0`."""

    terms: list[tuple[str, str]] = []


class _Examples(BaseModel):
    given: int
    names: list[Any]
    rows: list[tuple[str, ...]]


class _Earlier(BaseModel):
    """A manifest in format 1, 2 or 3. Format 1 has `scored`, and none of the fields after it."""

    format: Literal[1, 2, 3]
    parameters: _Parameters
    unnamed: list[str]
    rounding: float
    arrays: str
    examples: _Examples
    scored: bool = False
    method: _Method = _Method(number=1)
    columns: dict[str, Any] = Field({}, alias="schema")
    features: list[str] = []
    corrector: _Corrector = _Corrector()


def migrate(manifest: Mapping[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Return the manifest and the arrays of an earlier fit in format 4."""
    earlier = _Earlier.model_validate(manifest)
    if earlier.format == 1:
        arrays = _with_named_features(earlier, arrays)
    state = _from_kernels(earlier, arrays) if earlier.method.number == 1 else _from_terms(earlier, arrays)
    if swap := earlier.parameters.swap:
        state["backward"] = _backward_pairs(earlier, swap)

    plain = {name: part for name, part in state.items() if not isinstance(part, np.ndarray)}
    migrated_arrays = {
        **{f"examples.{name}": arrays[name] for name in OF_EXAMPLES},
        **{name: array for name, array in arrays.items() if name.startswith("features.") or name == "direction"},
        **{f"correction.{name}": part for name, part in state.items() if name not in plain},
    }
    migrated = {
        "format": 4,
        "parameters": earlier.parameters.model_dump(),
        "unnamed": earlier.unnamed,
        "relative_paths": {},
        "guessed_scale": None,  # A guess was stored as if it had been stated, and bounds the results.
        "reading": _reading(earlier.method),
        "schema": earlier.columns,
        "rounding": earlier.rounding,
        "precision": None,
        "even_noise": 1.0 if swap else earlier.method.even_noise,  # All pairs had one width of interval.
        "features": earlier.features,
        "correction": plain,
        "examples": earlier.examples.model_dump(),
        "arrays": earlier.arrays,
    }
    return migrated, migrated_arrays


def _reading(method: _Method) -> dict[str, Any]:
    """Return the `ReadingSettings` of a method."""
    is_first = method.number == 1
    return {
        "featurizers": [] if is_first else ["Light", "Overlap", "GivenColumns"],
        "light": method.light,
        "bos_before_chats": True,
        "mean_pooling": is_first,
        "answer_as_state": is_first,
        "seeks_probabilities": method.number == 3,
        "knows_router": False,
        "keeps_high_scores": True,  # Its scale may have been a guess.
    }


def _with_named_features(earlier: _Earlier, arrays: Arrays) -> Arrays:
    """Split format 1's one array of features into blocks, and fill in the fields that its manifest lacks."""
    features, widths = arrays["features"], arrays["views"]
    if len(widths):
        blocks = {"hidden: answer": features[..., : widths[0]], "hidden: text": features[..., widths[0] :]}
    else:
        is_embedded = earlier.parameters.embedder or "embedder" in earlier.unnamed
        blocks = {"embedding" if is_embedded else "hidden": features}
    added: Arrays = {"digests": Rows.of_texts(earlier.examples.rows).text_digests}
    if "guide" in arrays:
        added["direction"] = arrays["guide"]
        blocks["confounded"] = features @ arrays["guide"][..., None]
    earlier.features = list(blocks)
    earlier.columns = {"judges": ["0"] if earlier.scored else []}
    return arrays | added | {f"features.{name}": block for name, block in blocks.items()}


def _backward_pairs(earlier: _Earlier, swap: tuple[str, str]) -> Flags:
    """Find which clean pairs the fit saw turned round. That follows from their texts, which it holds."""
    fields = PromptSettings(earlier.parameters.template, earlier.parameters.instruction).fields
    first, second = map(fields.index, swap)
    if any(len(row) != len(fields) for row in earlier.examples.rows):
        raise ValueError("the examples do not match the prompt")
    return Sides(first, second, scale=(0, 1)).are_backward(as_inputs(earlier.examples.rows))


def _from_terms(earlier: _Earlier, arrays: Arrays) -> dict[str, Any]:
    """Return the state of a fit by method 2 or 3, which is already a sum of terms."""
    plain = earlier.corrector.model_dump()
    prefixes = ("basis.", "coefficients.", "link.", "diagnosis.", "weights.", "held_out")
    return {name: array for name, array in arrays.items() if name.startswith(prefixes)} | {
        "terms": [(*term, plain[f"basis.{number}"]) for number, term in enumerate(plain["terms"])],
        "link": plain["link"],
        "deviation": plain["deviation"],
        "no_bias": plain["no_bias"],
        # The coefficients of format 2 already allow for the weight of no bias.
        "applied": 1.0 if earlier.format == 2 else plain["applied"],
        "suspect": arrays["diagnosis.trust"] < SUSPECT_TRUST,
    }


# Method 1 stored the dual coefficients of several kernel ridge regressions, whose predictions add up. Each kernel is
#
#     (an RBF kernel on a mixture of the views, centred, and either plain or squared)
#     + variance * (1 + the product of the standardised first passes)
#     + the product of the standardised confounded predictions, if there are any.
#
# The sum is linear in each view's RBF kernel and in those two numbers, so it is a sum of today's terms.

KERNEL_WIDTH = 4.0  # in mean squared distances
LATER_VIEW_SHARES = (0.0, 0.3)
LINE_VARIANCES = (0.1, 3.0)
MANY_EXAMPLES = 500  # Past this, only the last share and the last variance were used.


def _from_kernels(earlier: _Earlier, arrays: Arrays) -> dict[str, Any]:
    """Return the state of a fit by method 1, which blended its solver with the prompt, the median and no correction."""
    first = Output(arrays["first_pass"], {name: arrays[f"features.{name}"] for name in earlier.features})
    weight = {name: float(arrays.get(f"weights.{name}", [0])[0]) for name in ("prompt", "median", "none")}
    unprompted = 1 - weight["prompt"]
    median_share, no_bias = (weight[name] / (unprompted or 1) for name in ("median", "none"))

    # The median is a shift, with a slope that takes the first pass away.
    terms, solved = _kernel_terms(first, arrays)
    coefficients = [(1 - median_share - no_bias) * own for own in solved]
    coefficients[0] += median_share * (np.median(arrays["labels"]) - first.values.mean())
    coefficients[1] -= median_share
    model = AdditiveModel(terms, coefficients, Censored(-np.inf, np.inf), deviation=1.0, no_bias=no_bias)

    # A residual prompt shows the residuals with their outliers pulled in, which the trust in each label gives back.
    held_out, effect = arrays["solution.held_out"], arrays["solution.effect"]
    errors = arrays["labels"] - effect - first.values - held_out
    trust = np.divide(arrays["solution.winsorised"] - held_out, errors, out=np.ones_like(errors), where=errors != 0)
    return model.state() | {
        "diagnosis.held_out": held_out,
        "diagnosis.trust": trust,
        "diagnosis.proxy_effect": effect,
        "suspect": arrays["solution.suspect"],
        "weights.solve": np.array([unprompted]),
        "weights.prompt": np.array([weight["prompt"]]),
        "held_out": arrays.get("held_out", held_out),
    }


def _kernel_terms(first: Output, arrays: Arrays) -> tuple[list[Term], list[Array]]:
    """Return the terms and the coefficients of method 1's solver. The shift comes first, and then the slope."""
    views = {name: _whole_kernel(view[0].astype(float)) for name, view in first.views.items()}
    has_few = first.values.shape[1] <= MANY_EXAMPLES
    shares = (0.0,) if len(views) == 1 else LATER_VIEW_SHARES if has_few else LATER_VIEW_SHARES[-1:]
    variances = LINE_VARIANCES if has_few else LINE_VARIANCES[-1:]
    duals = arrays["solution.dual"].reshape(len(shares), 2, len(variances), -1)  # The 2 are plain and squared.

    by_variance = variances @ duals.sum((0, 1))
    shift = by_variance.sum() - arrays["solution.effect"].mean()
    terms, coefficients = [Term("shift", "shift", Levels(np.ones(1)))], [np.array([shift])]
    lines = [("slope", FIRST_PASS, first.values[0], by_variance)]
    if "confounded" in first.features:
        lines.append(("confounded", "confounded", first.features["confounded"][0, :, 0], duals.sum((0, 1, 2))))
    for name, block, values, dual in lines:
        is_flat = arrays["narrow"][0] or values.std() <= 1e-9
        terms.append(Term(name, block, Line(values.mean(keepdims=True), np.ones(1), np.inf, np.eye(1))))
        coefficients.append(np.array([0.0 if is_flat else dual @ (values - values.mean()) / values.var()]))

    kernels = np.stack([kernel for _, kernel in views.values()])
    by_view = np.zeros(kernels.shape[:2])
    for share, (plain, squared) in zip(shares, duals.sum(2), strict=True):
        mixture = KERNEL_WIDTH * np.array([1 - share, share][: len(views)])
        mixed = np.tensordot(mixture, kernels, 1)
        centred = mixed - mixed.mean(0) - mixed.mean(1, keepdims=True) + mixed.mean()
        dual = plain + centred @ squared * centred.trace() / max((centred**2).sum(), 1e-12)
        by_view += np.outer(mixture, dual - dual.mean())
    for (name, (basis, kernel)), dual in zip(views.items(), by_view, strict=True):
        terms.append(Term(kind_of(name), name, replace(basis, mean=kernel.mean(0), projection=dual[:, None])))
        coefficients.append(np.ones(1))
    return terms, coefficients


def _whole_kernel(view: Array) -> tuple[Smooth, Array]:
    """Return an RBF basis with every example as an anchor, and the kernel between the examples."""
    centre = view.mean(0)
    anchors = view - centre
    mean_squared_distance = 2 * (anchors**2).sum(1).mean()
    reach = KERNEL_WIDTH * mean_squared_distance if mean_squared_distance > 1e-18 else np.inf
    basis = Smooth(centre, anchors, reach, mean=np.zeros(len(view)), projection=np.eye(len(view)))
    return basis, basis(view)
