"""Correct a language model's biased predictions, of numbers or of classes, with a few labels you trust."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    from ddbias_llm.auditing.class_result import ClassAudit
    from ddbias_llm.auditing.criteria import audit_criteria
    from ddbias_llm.auditing.result import Audit, audit
    from ddbias_llm.classifier import DDbiasClassifier
    from ddbias_llm.correction.selection import select_unbiased
    from ddbias_llm.data.rows import Prompt
    from ddbias_llm.labels.draw import draw_labels
    from ddbias_llm.pipeline import DDbiasPipeline
    from ddbias_llm.runtime.batches import BatchPredictor
    from ddbias_llm.scorers.served.model import ServedModel

__version__ = "0.5.0"
__all__ = [
    "Audit",
    "BatchPredictor",
    "ClassAudit",
    "DDbiasClassifier",
    "DDbiasPipeline",
    "InputError",
    "Prompt",
    "ServedModel",
    "audit",
    "audit_criteria",
    "draw_labels",
    "select_unbiased",
]

# Imported on first use, so that `ddbias --help` starts at once.
_HOMES = {
    "Audit": "auditing.result",
    "BatchPredictor": "runtime.batches",
    "ClassAudit": "auditing.class_result",
    "DDbiasClassifier": "classifier",
    "DDbiasPipeline": "pipeline",
    "Prompt": "data.rows",
    "ServedModel": "scorers.served.model",
    "audit": "auditing.result",
    "audit_criteria": "auditing.criteria",
    "draw_labels": "labels.draw",
    "select_unbiased": "correction.selection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
