"""The opening of a page on several criteria: each answer is given once, with the criteria for which it holds."""

from collections import defaultdict
from collections.abc import Mapping

from ddbias_llm.auditing.analyses import Results
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences import listed


def leaders(results: Mapping[str, Results]) -> list[str]:
    """Say which system is ahead on which criteria, and where that is open."""
    return _by_answer({criterion: _leader(result) for criterion, result in results.items()})


def trust(results: Mapping[str, Results]) -> list[str]:
    """Say which way the judge leans on which criteria, and where it has other biases."""
    sentences = _by_answer({criterion: _leaning(result) for criterion, result in results.items()})
    biased = [criterion for criterion, result in results.items() if _has_other_biases(result)]
    if biased:
        sentences.append(f"It also treats some kinds of answers unevenly on {_criteria(biased, len(results))}.")
    return sentences


def _leader(results: Results) -> str:
    headline = results.of(rank_systems).headline
    assert headline
    leaders = headline.facts.get("leaders", [headline])
    clear = [leader.facts["system"] for leader in leaders if _is_clear(leader)]
    if not clear:
        return "The labels cannot yet tell which is best"
    if len(clear) > 1:
        return f"{listed(clear)} are each ahead in their own league"
    if len(leaders) > 1 or headline.facts["league"]:
        return f"{clear[0]} is ahead in its own league"
    return f"{clear[0]} is ahead of every other system"


def _is_clear(leader: Finding) -> bool:
    return leader.code == "leader" and not leader.facts["rivals"] and not leader.facts["unlabelled_above"]


def _leaning(results: Results) -> str:
    biases = results.of(find_biases)
    if not biases.is_leaning:
        return "The labels do not show that the judge leans one way"
    is_above = biases.leaning.facts["effect"] > 0
    if biases.leaning.code == "leniency found":
        return f"The judge is too {'lenient' if is_above else 'harsh'}"
    return f"The judge favours the {'second' if is_above else 'first'} answer of a pair"


def _has_other_biases(results: Results) -> bool:
    biases = results.of(find_biases)
    return bool(biases.attributes["biases"]["found"].sum() > biases.is_leaning)


def _by_answer(answers: Mapping[str, str]) -> list[str]:
    criteria = defaultdict(list)
    for criterion, answer in answers.items():
        criteria[answer].append(criterion)
    return [f"{answer} on {_criteria(names, len(answers))}." for answer, names in criteria.items()]


def _criteria(names: list[str], count: int) -> str:
    return f"all {count} criteria" if len(names) == count > 2 else listed(names)
