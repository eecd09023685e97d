"""The words for ratings from pairs."""

from typing import Any

from ddbias_llm.auditing.render.sentences.base import listed, register
from ddbias_llm.auditing.render.wording import Wording

NAMED_LEAGUES = 4


def _separate_leagues(wording: Wording, leagues: list[list[Any]]) -> str:
    shown = "; ".join(map(listed, leagues[:NAMED_LEAGUES]))
    more = "; and so on" if len(leagues) > NAMED_LEAGUES else ""
    return (
        f"The systems form {len(leagues)} leagues that no chain of pairs connects: {shown}{more}. "
        "Win rates, ratings and ranks hold within a league only. To compare two leagues, add pairs between them."
    )


def _self_matches(wording: Wording, count: int, unrated: list[Any]) -> str:
    pairs = "1 pair has" if count == 1 else f"{count:,} pairs have"
    without_rating = f" That leaves no rating for {listed(unrated)}." if unrated else ""
    return f"{pairs} the same system on both sides, which does not count in the ratings.{without_rating}"


register(
    {
        "separate leagues": _separate_leagues,
        "self-matches": _self_matches,
    }
)
