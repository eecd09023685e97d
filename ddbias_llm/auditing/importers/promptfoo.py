"""What `promptfoo eval --output` writes as .json or .jsonl."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from ddbias_llm.auditing.importers.answer import Answer, Grade, group_of, score_of, text_of

TOOL = "promptfoo"

_RUN_ERROR = 2  # as a failureReason; 1 is a failed assertion
_BY_MODEL = re.compile(r"rubric|model-graded|g-eval|factuality|relevance|context-|goal-success|select-best")

# A grading that fails scores 0. Only some assertions mark it with graderError, so for others the reason must tell.
_FAILURE = re.compile(
    r"API (call |response )?error|No output\Z|Error parsing output|Could not (perform remote grading|extract JSON)"
    r"|Factuality checker output|Invalid (category value|select-best verdict)"
    r"|Custom function threw error|(Python|Ruby) code execution failed"
)
_VERDICT_OPENINGS = {
    "model-graded-closedqa": "The submission",
    "context-faithfulness": "Faithfulness",
    "context-recall": "Recall",
    "context-relevance": "Context relevance",
}


def recognises(log: dict[str, Any]) -> bool:
    results = _results(log)
    if not isinstance(results, list):
        return False
    return "evalId" in log or any(isinstance(result, dict) and "promptIdx" in result for result in results)


def answers(log: dict[str, Any]) -> Iterator[Answer]:
    results = sorted(_results(log), key=lambda result: (result["testIdx"], result["promptIdx"]))
    systems = _systems(results)
    for result in results:
        response = result.get("response") or {}
        failed = result.get("failureReason") == _RUN_ERROR or bool(response.get("error"))
        context = _context(result)
        grades = {} if failed else _grades(result.get("gradingResult") or {})
        yield Answer(
            text_of(response.get("output")), context, systems[_column(result)], group_of(context), grades, failed
        )


def _results(log: dict[str, Any]) -> Any:
    results = log.get("results")
    return results.get("results") if isinstance(results, dict) else results


def _column(result: dict[str, Any]) -> tuple[str, int]:
    return text_of(result["provider"].get("label") or result["provider"]["id"]), result["promptIdx"]


def _systems(results: list[dict[str, Any]]) -> dict[tuple[str, int], str]:
    """Name each column of promptfoo's table by its provider, and by as much more as tells the columns apart."""
    prompts = {_column(result): " ".join(text_of(result["prompt"].get("label")).split())[:60] for result in results}
    several = len(set(prompts.values())) > 1
    names = {column: f"{column[0]} / {prompt}" if several else column[0] for column, prompt in prompts.items()}
    taken = list(names.values())
    return {column: f"{name} #{column[1] + 1}" if taken.count(name) > 1 else name for column, name in names.items()}


def _context(result: dict[str, Any]) -> str:
    """Return the test's variables, since the filled prompt would show raters the system."""
    given = result.get("vars") or {}
    shown = {name: text_of(given[name]) for name in sorted(given) if not name.startswith("_") and name != "sessionId"}
    if len(shown) > 1:
        return "\n".join(f"{text_of(name)}: {value}" for name, value in shown.items())
    return next(iter(shown.values())) if shown else text_of(result["prompt"]["raw"])


def _grades(grading: dict[str, Any]) -> dict[str, Grade]:
    """Return each assertion under its metric or type, the scores that scripts name, and promptfoo's overall score."""
    parts = defaultdict(list)
    for part in _assertions(grading.get("componentResults") or []):
        assertion = part.get("assertion") or {}
        parts[text_of(assertion.get("metric") or assertion.get("type") or "assertion")].append((assertion, part))
    if not parts:  # a test without assertions passes with a score of 1
        return {}
    of_assertions = {name: _mean_grade(alike) for name, alike in parts.items()}
    # Where a grading failed, its 0 may be among what the totals averaged.
    all_graded = all(grade.score is not None for grade in of_assertions.values())
    totals = {"overall": grading.get("score"), **(grading.get("namedScores") or {})}
    return {name: Grade(score_of(score) if all_graded else None) for name, score in totals.items()} | of_assertions


def _assertions(components: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The list repeats a component's own components after it. A set gives way to those; a script stands for them."""
    remaining = iter(components)
    for component in remaining:
        inner = component.get("componentResults") or []
        for _ in inner:
            next(remaining, None)
        yield from _assertions(inner) if inner and not component.get("assertion") else [component]


def _mean_grade(parts: list[tuple[dict[str, Any], dict[str, Any]]]) -> Grade:
    scores = [None if _failed(assertion, part) else score_of(part.get("score")) for assertion, part in parts]
    known = [score for score in scores if score is not None]
    weights = [assertion.get("weight", 1) for assertion, _ in parts]
    mean = None
    if None not in scores:
        mean = known[0] if len(known) == 1 else fmean(known, weights if sum(weights) else None)
    by_model = any(_BY_MODEL.search(assertion.get("type", "")) for assertion, _ in parts)
    return Grade(mean, "\n\n".join(text_of(part.get("reason")) for _, part in parts), by_model)


def _failed(assertion: dict[str, Any], part: dict[str, Any]) -> bool:
    reason = text_of(part.get("reason"))
    unusual = not reason.startswith(_VERDICT_OPENINGS.get(assertion.get("type", ""), ""))
    marked = (part.get("metadata") or {}).get("graderError")
    return bool(marked or (not part.get("score") and (unusual or _FAILURE.match(reason))))
