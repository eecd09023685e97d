"""The second passes. Each kind is a `Corrector` in a file of its own, and `make_corrector` chooses among them."""

from typing import Literal

from ddbias_llm.core.correctors.base import Corrector
from ddbias_llm.core.correctors.blend import Blend, Screened
from ddbias_llm.core.correctors.median import Median
from ddbias_llm.core.correctors.prompt import ResidualPrompt
from ddbias_llm.core.correctors.solver import Solver
from ddbias_llm.core.learner import Learner

SECOND_PASSES = ("auto", "prompt", "solve")
DEFAULT_NEIGHBOURS = 8


def make_corrector(
    second_pass: str,
    learner: Learner | None = None,
    neighbours: int | Literal["all"] = DEFAULT_NEIGHBOURS,
    seed: int = 0,
) -> Corrector:
    """`learner` answers residual prompts. Without one, "auto" does not try them."""
    if second_pass == "solve":
        return Solver()
    prompts = [ResidualPrompt(learner, neighbours=neighbours, balance_signs=True, seed=seed)] if learner else []
    return Screened(Solver(), *prompts) if second_pass == "prompt" else Blend(Solver(), *prompts, Median())
