"""Telling a reward model or a classifier from a language model. transformers would load it with its head dropped."""

import re
from collections.abc import Iterable

from ddbias_llm.errors import InputError

# This matches transformers' classes, the usual names of custom ones, and PEFT's task types.
_KIND = re.compile(r"Classifi|Reward|Regression|ForScore|QuestionAnswering|MultipleChoice|_CLS$|^QUESTION_ANS$")
_WEIGHT = re.compile(r"(score|score_head|classifier|reward_head|regression_layer)\.")


def check_no_head(name: str, kinds: Iterable[str] = (), unused_weights: Iterable[str] = ()) -> None:
    """`kinds` are the model's class names and task types. `unused_weights` are those that a language model left out."""
    signs = [*filter(_KIND.search, kinds), *sorted(filter(_WEIGHT.match, unused_weights))]
    if signs:
        raise InputError(
            f"{name} is a reward model or a classifier ({signs[0]}): its number comes from a head, and only a model "
            "that writes its number can be run here. Run it yourself, and pass its outputs as scores= "
            "(--score-column), with no model."
        )
