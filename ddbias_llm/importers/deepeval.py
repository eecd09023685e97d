"""Reading DeepEval's test runs: those in a results folder, and .deepeval/.latest_test_run.json."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ddbias_llm.importers.answer import Answer, Grade, Run, fields_of, group_of, score_of, text_of, transcript

TOOL = "DeepEval"

_REVERSED_IN_VERSION_4 = ("Toxicity", "Bias", "Hallucination", "Misuse")  # In 3.x, lower is better for these.
_DIGITS = 12  # A flipped score is rounded, so that 1 - 0.9 is 0.1.
_NOT_ABOUT_THE_ANSWER = re.compile(
    r"(Turn )?Contextual (Recall|Precision|Relevancy|Entities Recall)( \(ragas\))?"
    r"|(Tool|Argument) Correctness|Tool Permission"
)


def recognises(log: dict[str, Any]) -> bool:
    return "testRunData" in log or "testCases" in log


def run(log: dict[str, Any]) -> Run:
    test_run = log.get("testRunData", log)
    return Run(fields_of({name: test_run.get(name) for name in ("identifier", "hyperparameters")}))


def answers(log: dict[str, Any], hidden: Collection[str]) -> Iterator[Answer]:
    test_run = log.get("testRunData", log)
    settings = {name.casefold(): value for name, value in (test_run.get("hyperparameters") or {}).items()}
    model = text_of(settings.get("model"))
    cases = [*test_run["testCases"], *(test_run.get("conversationalTestCases") or [])]
    directions = _directions(cases)
    for case in cases:
        question, text = _exchange(case)
        yield Answer(
            text=text,
            context="\n\n".join([question, *_evidence(case)]),
            system=model or text_of(test_run.get("identifier")),
            group=group_of(question),
            grades=_grades(case, directions),
            model=model,
            fields=fields_of(
                {"metadata": case.get("metadata") or case.get("additionalMetadata"), "tags": case.get("tags")}
            ),
        )


def _exchange(case: dict[str, Any]) -> tuple[str, str]:
    """Return a case's question and its answer. A conversation is one answer, to its scenario or its opening."""
    if "turns" not in case:
        return text_of(case["input"]), text_of(case.get("actualOutput"))
    turns = [(turn["role"], text_of(turn["content"])) for turn in case["turns"]]
    opening = next((said for role, said in turns if role == "user"), "")
    return text_of(case.get("scenario") or opening), transcript(turns)


def _evidence(case: dict[str, Any]) -> list[str]:
    """Return the documents that were retrieved, and then those that the case and its turns give besides."""
    retrieved = list(map(text_of, case.get("retrievalContext") or []))
    in_turns = [document for turn in case.get("turns") or [] for document in turn.get("retrievalContext") or []]
    further = dict.fromkeys(map(text_of, [*(case.get("context") or []), *in_turns]))
    return retrieved + [document for document in further if document not in retrieved]


def _says_lower_is_better(metric: dict[str, Any]) -> bool | None:
    """Tell a metric's direction from the side of its threshold on which it passed. None says that it does not show."""
    score, threshold = score_of(metric.get("score")), score_of(metric.get("threshold"))
    if metric.get("error") or score is None or threshold is None or metric.get("success") is None:
        return None
    if score != threshold:
        return bool(metric["success"]) == (score < threshold)
    if metric["name"] in _REVERSED_IN_VERSION_4 and threshold in (
        0,
        1,
    ):  # Strict mode puts the threshold at the best score.
        return threshold == 0
    return None


def _directions(cases: list[dict[str, Any]]) -> dict[str, set[bool]]:
    """Collect for each metric what its grades say on whether lower is better."""
    directions = defaultdict(set)
    for case in cases:
        for metric in case.get("metricsData") or []:
            if (is_lower_better := _says_lower_is_better(metric)) is not None:
                directions[metric["name"]].add(is_lower_better)
    return directions


def _grades(case: dict[str, Any], directions: Mapping[str, set[bool]]) -> dict[str, Grade]:
    """Return a case's grades by metric, each turned so that higher is better."""
    grades: dict[str, Grade] = {}
    for metric in case.get("metricsData") or []:
        name, copies = text_of(metric["name"]), 1
        while name in grades:  # One metric may be run with two judges.
            copies += 1
            name = f"{metric['name']} {copies}"
        score, is_flipped = _upward_score(metric, directions.get(metric["name"], set()))
        reads_answer = not _NOT_ABOUT_THE_ANSWER.fullmatch(metric["name"])
        by_model = bool(metric.get("evaluationModel"))
        grades[name] = Grade(
            score, text_of(metric.get("reason")), by_model, reads_answer, is_flipped, place=len(grades)
        )
    return grades


def _upward_score(metric: dict[str, Any], directions: set[bool]) -> tuple[float | None, bool]:
    """Return a score on which higher is better, and whether it was flipped for that."""
    if metric.get("error") or (score := score_of(metric.get("score"))) is None:
        return None, False
    is_lower_better = directions == {True}
    if metric["name"] in _REVERSED_IN_VERSION_4 and len(directions) != 1:
        own_direction = _says_lower_is_better(metric)
        # Only 4.x allows a metric without a threshold, and the middle of the scale is the same either way.
        if own_direction is None and metric.get("threshold") is not None and score != 1 - score:
            return None, False
        is_lower_better = bool(own_direction)
    return (round(1 - score, _DIGITS), True) if is_lower_better else (score, False)
