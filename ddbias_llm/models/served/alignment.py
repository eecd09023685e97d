"""Finding a reply's answer among its tokens, which need not spell the reply exactly.

They may begin with thinking that the text leaves out, end with the token that ended the turn, or garble a character
that takes several tokens.
"""

from collections.abc import Sequence

from ddbias_llm.data.replies import Found
from ddbias_llm.models.served.numerals import Step, from_place

MAX_ENDING_TOKENS = 2  # that a host may list after the text


def spelled(steps: Sequence[Step]) -> str:
    return "".join(step.token for step in steps)


def steps_from_answer(steps: Sequence[Step], text: str, answer: Found) -> list[Step]:
    """Give the steps from the answer on, or none if the tokens agree with the text neither after it nor before it.

    >>> steps = [Step(token, {}) for token in ("<think>", "4", "</think>", "4", "<|im_end|>")]
    >>> [step.token for step in steps_from_answer(steps, "4", Found(4.0, 0, 1))]
    ['4', '']
    """
    rest = text[answer.start :].rstrip()
    for ending in range(min(MAX_ENDING_TOKENS, len(steps)) + 1):
        end = len(steps) - ending
        if (written := spelled(steps[:end]).rstrip()).endswith(rest):
            # The ending adds no text, but its alternatives tell whether the number might have gone on.
            silent = [step._replace(token="") for step in steps[end:]]
            return from_place([*steps[:end], *silent], len(written) - len(rest))
    whole, opening = spelled(steps), text[: answer.end].lstrip()
    if whole.lstrip().startswith(opening):
        return from_place(steps, whole.index(opening) + len(opening) - (answer.end - answer.start))
    return []
