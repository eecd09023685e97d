"""What `promptfoo eval --output` writes as .json or .jsonl."""

from collections.abc import Collection, Iterator
from typing import Any

from ddbias_llm.auditing.importers import promptfoo_grades
from ddbias_llm.auditing.importers.answer import RUN_FAILED, Answer, Run, fields_of, group_of, text_of

TOOL = "promptfoo"

_RUN_ERROR = 2  # as a failureReason; 1 is a failed assertion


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
    counts_tokens = promptfoo_grades.factuality_counts_tokens(results)
    for result in results:
        response = result.get("response") or {}
        failed = result.get("failureReason") == _RUN_ERROR or bool(response.get("error"))
        context = _context(result, hidden)
        yield Answer(
            text=text_of(response.get("output")),
            context=context,
            system=systems[_column(result)],
            group=group_of(context),
            grades={} if failed else promptfoo_grades.grades(result, counts_tokens),
            failure=RUN_FAILED if failed else "",
            model=_column(result)[0],
            overrides=promptfoo_grades.overrides(result),
            fields=_fields(result),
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
