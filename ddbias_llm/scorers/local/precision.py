"""The precision that a named model runs in, where the user names none.

On GPUs it is bfloat16 if they all have the instructions for it. On a CPU that has them it is "mixed": the model stays
in float32, and only the products of its layers are in bfloat16. A saved fit keeps its precision.
"""

from collections.abc import Callable

import torch

from ddbias_llm.errors import check_choice
from ddbias_llm.scorers.local.cpu import tunable
from ddbias_llm.scorers.local.model import LocalModel
from ddbias_llm.scorers.local.products import ROUNDED_PRODUCTS, cpu_has_bfloat16

Loader = Callable[[str], LocalModel]  # loads a model, untuned, in the precision of this name

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPES |= dict.fromkeys(ROUNDED_PRODUCTS, torch.float32)  # Such a model is rounded when it is tuned.
# By default these keep to float32. Rounding its queries and keys leaves Pythia too little margin. Phi is built alike,
# and is unmeasured.
TOO_SENSITIVE = ("gpt_neox", "phi")


def dtype_name(dtype: object) -> str:
    """Return the name of a precision that is given by name or as PyTorch's type, and refuse an unknown one."""
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return name


def rounded_products(dtype: object) -> str | None:
    """Return the name of a precision if it is one of `ROUNDED_PRODUCTS`, and else None."""
    return name if dtype is not None and (name := dtype_name(dtype)) in ROUNDED_PRODUCTS else None


def precision_on(gpus: list[torch.device]) -> str:
    """Choose bfloat16 if there are GPUs and each has the instructions for it, and else float32."""
    return "bfloat16" if gpus and all(map(_gpu_has_bfloat16, gpus)) else "float32"


def load_for_cpu(load: Loader, earlier: str | None) -> LocalModel:
    """Load and tune a model in the `earlier` precision of a saved fit, or else in the one that suits it and the CPU.

    float32 stands in for an earlier precision that would be slow here, or could not run.
    """
    local = load("bfloat16" if earlier == "bfloat16" and cpu_has_bfloat16() else "float32")
    wanted = earlier
    if earlier is None and cpu_has_bfloat16() and local.config.model_type not in TOO_SENSITIVE:
        wanted = "mixed"
    local.tune(wanted if wanted in ROUNDED_PRODUCTS and tunable(local.model, wanted) else None)
    return local


def _gpu_has_bfloat16(gpu: torch.device) -> bool:
    with torch.cuda.device(gpu):  # PyTorch answers for the current one.
        return torch.cuda.is_bf16_supported(including_emulation=False)
