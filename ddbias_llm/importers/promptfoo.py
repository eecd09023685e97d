"""Reading the .json and .jsonl files that `promptfoo eval --output` writes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ddbias_llm.data.statements import is_notice
from ddbias_llm.importers.answer import RUN_FAILED, Answer, Grade, Run, fields_of, group_of, score_of, text_of

TOOL = "promptfoo"

_RUN_ERROR = 2  # This is a failureReason, where 1 is a failed assertion.


def recognises(log: dict[str, Any]) -> bool:
    results = _results(log)
    if not isinstance(results, list):
        return False
    return "evalId" in log or any(isinstance(result, dict) and "promptIdx" in result for result in results)


def run(log: dict[str, Any]) -> Run:
    config = log.get("config") or {}
    return Run(fields_of({name: config.get(name) for name in ("description", "tags")}))


def answers(log: dict[str, Any], hidden: Collection[str]) -> Iterator[Answer]:
    results = sorted(_results(log), key=lambda result: (result["testIdx"], result["promptIdx"]))
    systems = _systems(results)
    counts_tokens = _factuality_counts_tokens(results)
    for result in results:
        response = result.get("response") or {}
        failed = result.get("failureReason") == _RUN_ERROR or bool(response.get("error"))
        context = _context(result, hidden)
        yield Answer(
            text=text_of(response.get("output")),
            context=context,
            system=systems[_column(result)],
            group=group_of(context),
            grades={} if failed else _grades(result, counts_tokens),
            failure=RUN_FAILED if failed else "",
            model=_column(result)[0],
            overrides=_overrides(result),
            fields=_fields(result),
        )


def _results(log: dict[str, Any]) -> Any:
    results = log.get("results")
    return results.get("results") if isinstance(results, dict) else results


def _column(result: dict[str, Any]) -> tuple[str, int]:
    """Return the column of promptfoo's table that a result is in: its provider, and its prompt's index."""
    return text_of(result["provider"].get("label") or result["provider"]["id"]), result["promptIdx"]


def _systems(results: list[dict[str, Any]]) -> dict[tuple[str, int], str]:
    """Name each column of promptfoo's table by its provider, and by as much more as tells the columns apart."""
    prompts = {_column(result): " ".join(text_of(result["prompt"].get("label")).split())[:60] for result in results}
    several = len(set(prompts.values())) > 1
    names = {column: f"{column[0]} / {prompt}" if several else column[0] for column, prompt in prompts.items()}
    taken = list(names.values())
    return {column: f"{name} #{column[1] + 1}" if taken.count(name) > 1 else name for column, name in names.items()}


def _variables(result: dict[str, Any]) -> dict[str, Any]:
    """Return the test's variables, without those that promptfoo adds."""
    given = result.get("vars") or {}
    return {name: given[name] for name in sorted(given) if not name.startswith("_") and name != "sessionId"}


def _context(result: dict[str, Any], hidden: Collection[str]) -> str:
    """Return the test's variables, since the filled prompt would show raters the system."""
    variables = _variables(result)
    if not variables:
        return text_of(result["prompt"]["raw"])
    shown = {name: text_of(value) for name, value in variables.items() if f"vars.{name}" not in hidden}
    if len(shown) == 1:
        return next(iter(shown.values()))
    return "\n".join(f"{text_of(name)}: {value}" for name, value in shown.items())


def _fields(result: dict[str, Any]) -> dict[str, str]:
    metadata = (result.get("testCase") or {}).get("metadata")
    provider = {"id": result["provider"].get("id"), "label": _column(result)[0]}
    prompt = {"label": result["prompt"].get("label")}
    return fields_of({"vars": _variables(result), "metadata": metadata, "provider": provider, "prompt": prompt})


# Reading a result's grades. The tool writes 0 for a failed grading, and a person's score over its own.

_OVERALL = "overall"

_HUMAN = "human"  # A thumb in promptfoo's viewer adds a component of this type.
_MANUAL = "Manual result (overrides"  # The reason opens so once a person has set the score.
_DIGITS = 12  # A mean is rounded to so many decimals.
_BY_MODEL = re.compile(r"rubric|model-graded|g-eval|factuality|relevance|context-|goal-success|select-best")
_NOT_ABOUT_THE_ANSWER = ("context-recall", "context-relevance", "latency", "cost")

# Current releases mark a failed grading with graderError. In others, and for scripts, the reason must tell.
_FAILURE = re.compile(
    r"API (call |response )?error|No output\Z|No embedding|Error parsing output|Moderation API error"
    r"|Could not (perform remote grading|extract JSON)|Factuality checker output"
    r"|Invalid (category value|select-best verdict)"
)
_SCRIPT_THREW = re.compile(r"Custom function threw error|(Python|Ruby) code execution failed")
_NO_TOTAL = re.compile(r"Scoring function error|Assertion aggregation error")
_PROVIDER_ERROR = re.compile(
    r"\A\w*(error|exception)\b|rate.?limit|timed out|timeout|overloaded|quota|unavailable|API key|\bHTTP \d{3}",
    re.IGNORECASE,
)
# A real verdict of these kinds has a reason that opens so. Any other reason is an error's.
_VERDICT_OPENINGS: dict[str, str | tuple[str, ...]] = {
    "answer-relevance": "Relevance",
    "model-graded-closedqa": "The submission",
    "context-faithfulness": "Faithfulness",
    "context-recall": "Recall",
    "context-relevance": "Context relevance",
    "select-best": "Output",
    "similar": ("Similarity", "Distance", "None of the provided values"),
    "classifier": ("Classification", "Maximum classification"),
}


@dataclass(frozen=True)
class _Check:
    """One assertion's result."""

    component: dict[str, Any]
    weight: float  # This is its weight in the overall score.
    set_metric: str = ""  # This is the metric of the assert-set that it is in.
    failed: bool = False

    @property
    def assertion(self) -> dict[str, Any]:
        return self.component.get("assertion") or {}

    @property
    def kind(self) -> str:
        return text_of(self.assertion.get("type")).removeprefix("not-")

    @property
    def metric(self) -> str:
        return text_of(self.assertion.get("metric") or self.assertion.get("type") or "assertion")

    @property
    def reason(self) -> str:
        return text_of(self.component.get("reason"))

    @property
    def by_model(self) -> bool:
        return bool(_BY_MODEL.search(self.kind))

    @property
    def reads_answer(self) -> bool:
        return self.kind not in _NOT_ABOUT_THE_ANSWER

    @property
    def used_tokens(self) -> bool:
        used = self.component.get("tokensUsed") or {}
        return any(used.get(kind) for kind in ("total", "completion", "cached"))


def _grades(result: dict[str, Any], counts_tokens: bool) -> dict[str, Grade]:
    """Return each assertion under its metric or type, the scores that scripts name, and promptfoo's overall score."""
    checks = _with_failures(list(_checks(result)), counts_tokens)
    if not checks:  # A test without assertions passes with a score of 1, which is no grade.
        return {}
    by_metric = defaultdict(list)
    for check in checks:
        for name in dict.fromkeys(filter(None, [check.set_metric, check.metric])):
            by_metric[name].append(check)

    # Where a grading failed, its 0 may be among what a named score averaged.
    all_graded = not any(check.failed for check in checks)
    named = (result["gradingResult"].get("namedScores") or {}).items()
    totals = {_OVERALL: _overall(result, checks)}
    totals |= {name: score_of(score) if all_graded else None for name, score in named}
    places = {name: place for place, name in enumerate(dict.fromkeys([_OVERALL, *by_metric, *sorted(totals)]))}
    graded = {name: Grade(score) for name, score in totals.items()}
    graded |= {name: _mean_grade(alike) for name, alike in by_metric.items()}
    return {name: replace(grade, place=places[name]) for name, grade in graded.items()}


def _overrides(result: dict[str, Any]) -> dict[str, float]:
    """Return the overall score if a person has set it."""
    grading = result.get("gradingResult") or {}
    has_thumb = any(map(_is_human, [grading, *(grading.get("componentResults") or [])]))
    is_manual = has_thumb or text_of(grading.get("reason")).startswith(_MANUAL)
    score = score_of(grading.get("score"))
    return {_OVERALL: score} if is_manual and score is not None else {}


def _factuality_counts_tokens(results: Sequence[dict[str, Any]]) -> bool:
    """Say whether the grader of factuality reports its tokens, so that a grading without any got no reply."""
    graded = [check for result in results for check in _checks(result) if "factuality" in check.kind]
    used = [check.used_tokens for check in graded if check.component.get("score")]
    return all(used) and any(check.used_tokens for check in graded)


def _is_human(component: dict[str, Any]) -> bool:
    return (component.get("assertion") or {}).get("type") == _HUMAN


def _checks(result: dict[str, Any]) -> Iterator[_Check]:
    """Yield the result of each assertion, without a person's.

    The log lists a component's inner components again after it. An assert-set is replaced by its members, while a
    script stands for its own.
    """
    remaining = iter((result.get("gradingResult") or {}).get("componentResults") or [])
    written = (result.get("testCase") or {}).get("assert") or []
    written_sets = (assertion for assertion in written if assertion.get("type") == "assert-set")
    for component in remaining:
        inner = component.get("componentResults") or []
        for _ in inner:
            next(remaining, None)
        if inner and not component.get("assertion"):
            written_set: dict[str, Any] = next(written_sets, {})
            yield from _members(inner, (component.get("metadata") or {}).get("assertionSet") or written_set)
        elif not _is_human(component):
            yield _Check(component, _weight(component.get("assertion")))


def _members(components: list[dict[str, Any]], assertion_set: dict[str, Any]) -> Iterator[_Check]:
    """Yield the members of an assert-set, which share its weight."""
    weights = [_weight(component.get("assertion")) for component in components]
    for component, weight in zip(components, weights, strict=True):
        share = weight / sum(weights) if weight else 0
        yield _Check(component, share * _weight(assertion_set), text_of(assertion_set.get("metric")))


def _weight(assertion: dict[str, Any] | None) -> float:
    weight = (assertion or {}).get("weight")
    return 1 if weight is None else weight


def _with_failures(checks: list[_Check], counts_tokens: bool) -> list[_Check]:
    """Mark the gradings that failed. A script that throws on an answer which fails a plain check has graded it 0."""
    checks = [replace(check, failed=_has_failed(check, counts_tokens)) for check in checks]
    plain = [check for check in checks if check.reads_answer and not (check.by_model or check.failed)]
    if all(check.component.get("pass", True) for check in plain):
        return checks
    return [replace(check, failed=False) if _SCRIPT_THREW.match(check.reason) else check for check in checks]


def _has_failed(check: _Check, counts_tokens: bool) -> bool:
    """Say whether an assertion could not be graded, so that its 0 is no verdict."""
    if (check.component.get("metadata") or {}).get("graderError"):
        return True
    if check.component.get("score"):
        return False
    if _FAILURE.match(check.reason) or _SCRIPT_THREW.match(check.reason):
        return True
    if check.by_model and not check.used_tokens and is_notice(check.reason):
        return True
    if "factuality" in check.kind:  # Its verdicts are free text, like its provider's errors.
        return not check.used_tokens and (counts_tokens or bool(_PROVIDER_ERROR.search(check.reason)))
    return not check.reason.startswith(_VERDICT_OPENINGS.get(check.kind, ""))


def _overall(result: dict[str, Any], checks: list[_Check]) -> float | None:
    """Return promptfoo's own total. Where a person has replaced it, it is worked out again if that is possible."""
    grading = result["gradingResult"]
    has_own_formula = bool((result.get("testCase") or {}).get("assertScoringFunction"))
    counted = checks if has_own_formula else [check for check in checks if check.weight] or checks
    if any(check.failed for check in counted) or _NO_TOTAL.match(text_of(grading.get("reason"))):
        return None
    if not _overrides(result):
        return score_of(grading.get("score"))
    return None if has_own_formula else _mean_grade(counted).score


def _mean_grade(checks: list[_Check]) -> Grade:
    """Return the weighted mean of some assertions. It has no score if any of them has none."""
    scores = [None if check.failed else score_of(check.component.get("score")) for check in checks]
    known = [score for score in scores if score is not None]
    weights = [check.weight for check in checks]
    mean = None
    if None not in scores:
        mean = known[0] if len(known) == 1 else round(fmean(known, weights if sum(weights) else None), _DIGITS)
    reasons = "\n\n".join(check.reason for check in checks)
    return Grade(mean, reasons, any(check.by_model for check in checks), any(check.reads_answer for check in checks))
