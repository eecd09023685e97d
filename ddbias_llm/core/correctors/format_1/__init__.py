"""The second pass of release 0.1, for the fits and runs that it saved. What it computes must never change."""

from ddbias_llm.core.correctors.base import Corrector
from ddbias_llm.core.correctors.blend import Blend
from ddbias_llm.core.correctors.format_1.median import Median
from ddbias_llm.core.correctors.format_1.nothing import NoCorrection
from ddbias_llm.core.correctors.format_1.solver import KernelSolver


def make_blend(*prompts: Corrector) -> Blend:
    return Blend(KernelSolver(), *prompts, Median(), NoCorrection(), power=1)
