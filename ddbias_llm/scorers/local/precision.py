"""The precision that a named model runs in, where the user names none.

On GPUs it is bfloat16 if they all have the instructions for it. On a CPU that has them, the model must also pass a
short trial of whether it reads texts in bfloat16 as it does in float32. A saved fit keeps its precision.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ddbias_llm.data.answers import Scale
from ddbias_llm.errors import InputError, check_choice
from ddbias_llm.learner import Array
from ddbias_llm.scorers.backend import ROUNDING, Job, ReplySettings
from ddbias_llm.scorers.local.cpu import tunable
from ddbias_llm.scorers.local.model import LocalModel
from ddbias_llm.scorers.prompts import Wording

Loader = Callable[[str], LocalModel]  # loads a model, untuned, in the precision of this name

# A model for 8-bit products is loaded in float32, and rounded when it is tuned.
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "int8": torch.float32}
OVERRIDE = "DDBIAS_CPU_BFLOAT16"  # This variable answers in place of the CPU: 1 for yes, and 0 for no.
BFLOAT16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16")

TRIAL_SCALE = Scale.of((1, 5))
TRIAL_WORDING = Wording("Review: {text}\nScore from 1 to 5:")
TRIAL_TEXTS = (
    "Wonderful food, and the kindest staff in town.",
    "Cold soup, a rude waiter and a wrong bill.",
    "It was fine, though nothing that I will remember.",
    "The answer is correct, but it skips two steps.",
    "This summary invents facts and misses the point.",
    "Clear, short and well argued.",
    "Arrived late. Works well so far.",
    "I wanted to like it, and I did not.",
)
MAX_ANSWER_DRIFT = 0.01
MAX_STATE_DRIFT = ROUNDING["half"] / 2  # This is well within what a saved fit allows, so it also loads in float32.


class TrialResult(NamedTuple):
    """How a model read the trial's texts."""

    answers: Array  # [texts]
    states: Array  # [texts, width]

    def answer_drift(self, other: "TrialResult") -> float:
        """Measure the mean shift of the answers, as a share of the scale's range."""
        return float(np.abs(other.answers - self.answers).mean() / (TRIAL_SCALE.high - TRIAL_SCALE.low))

    def state_drift(self, other: "TrialResult") -> float:
        """Measure the shift of the states, relative to their length."""
        return float(np.linalg.norm(other.states - self.states) / np.linalg.norm(self.states))


def dtype_name(dtype: object) -> str:
    """Return the name of a precision that is given by name or as PyTorch's type, and refuse an unknown one."""
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return name


def precision_on(gpus: list[torch.device]) -> str:
    """Choose bfloat16 if there are GPUs and each has the instructions for it, and else float32."""
    return "bfloat16" if gpus and all(map(_gpu_has_bfloat16, gpus)) else "float32"


def load_for_cpu(load: Loader, earlier: str | None) -> LocalModel:
    """Load and tune a model in the `earlier` precision of a saved fit, or else in the one that suits it and the CPU.

    float32 stands in for an earlier precision that would be slow here, or could not run.
    """
    if earlier is None and cpu_has_bfloat16() and (accurate := _load_if_accurate_in_bfloat16(load)):
        return accurate
    local = load("bfloat16" if earlier == "bfloat16" and cpu_has_bfloat16() else "float32")
    local.tune(int8=earlier == "int8" and tunable(local.model, int8=True))
    return local


def cpu_has_bfloat16() -> bool:
    """Tell whether this CPU has bfloat16 instructions that PyTorch can use."""
    if answer := os.environ.get(OVERRIDE):
        check_choice(OVERRIDE, answer, ("0", "1"))
        return answer == "1"
    if not torch.backends.mkldnn.is_available():  # Only oneDNN's products use the instructions.
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, BFLOAT16_INSTRUCTIONS))
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # An older PyTorch has only this.


def _gpu_has_bfloat16(gpu: torch.device) -> bool:
    with torch.cuda.device(gpu):  # PyTorch answers for the current one.
        return torch.cuda.is_bf16_supported(including_emulation=False)


def _load_if_accurate_in_bfloat16(load: Loader) -> LocalModel | None:
    """Return the tuned model in bfloat16 if it passes the trial. Only one precision is in memory at a time."""
    if (exact := take_trial(load("float32"))) is None:  # It is read only once, so tuning it would not pay.
        return None
    local = load("bfloat16")
    local.tune()
    if (rounded := take_trial(local)) is None:
        return None
    is_accurate = exact.answer_drift(rounded) <= MAX_ANSWER_DRIFT and exact.state_drift(rounded) <= MAX_STATE_DRIFT
    return local if is_accurate else None


def take_trial(local: LocalModel) -> TrialResult | None:
    """Have a model rate the trial's texts. Return None if it cannot write digits, or if its numbers overflow."""
    job = Job([], [(text,) for text in TRIAL_TEXTS])
    try:
        questioner = local.questioner(TRIAL_WORDING, TRIAL_SCALE, ReplySettings())
        batches = list(questioner.ask([job], features=True, batch_size=None))
    except InputError:
        return None
    order = np.argsort(np.concatenate([batch.queries for batch in batches]))
    answers = np.concatenate([batch.values for batch in batches])
    states = np.concatenate([np.hstack(list(batch.states.values())) for batch in batches])
    return TrialResult(answers[order], states[order])
