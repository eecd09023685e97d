"""DeepEval's test runs: those in a results folder, and .deepeval/.latest_test_run.json."""

from collections.abc import Iterator
from typing import Any

from ddbias_llm.auditing.importers.answer import Answer, Grade, group_of, score_of, text_of

TOOL = "DeepEval"


def recognises(log: dict[str, Any]) -> bool:
    return "testRunData" in log or "testCases" in log


def answers(log: dict[str, Any]) -> Iterator[Answer]:
    run = log.get("testRunData", log)
    settings = {name.casefold(): value for name, value in (run.get("hyperparameters") or {}).items()}
    system = text_of(settings.get("model") or run.get("identifier"))
    for case in run["testCases"]:
        question = text_of(case["input"])
        context = "\n\n".join([question, *map(text_of, case.get("retrievalContext") or [])])
        yield Answer(text_of(case.get("actualOutput")), context, system, group_of(question), _grades(case))
    for case in run.get("conversationalTestCases") or []:
        text = "\n\n".join(f"{turn['role']}: {text_of(turn['content'])}" for turn in case["turns"])
        opening = next((turn["content"] for turn in case["turns"] if turn["role"] == "user"), "")
        context = text_of(case.get("scenario") or opening)
        yield Answer(text, context, system, group_of(context), _grades(case))


def _grades(case: dict[str, Any]) -> dict[str, Grade]:
    grades: dict[str, Grade] = {}
    for metric in case.get("metricsData") or []:
        name, copies = text_of(metric["name"]), 1
        while name in grades:  # one metric under two judges
            copies += 1
            name = f"{metric['name']} {copies}"
        score = None if metric.get("error") else score_of(metric.get("score"))
        grades[name] = Grade(score, text_of(metric.get("reason")), bool(metric.get("evaluationModel")))
    return grades
