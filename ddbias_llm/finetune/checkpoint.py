"""What lets a run resume: the adapter's weights and the optimiser's state, and never the frozen model."""

from pathlib import Path
from typing import Any

import torch

from ddbias_llm.errors import InputError
from ddbias_llm.io.files import replacing
from ddbias_llm.models.local.loading import FINGERPRINT, was_trained_with_bos
from ddbias_llm.models.prompts.settings import RECORD

CHECKPOINT = "checkpoint.pt"
FINGERPRINT_FORMAT = "format-2"


class RunFolder:
    """An output folder, which belongs to one run: a `fingerprint` of its model, rows and settings."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self._fingerprint = path, fingerprint
        mark = path / FINGERPRINT
        started = path.exists() and any(file != mark for file in path.iterdir())
        if started and not (mark.exists() and mark.read_text().split()[:1] == [fingerprint]):
            raise InputError(
                f"{path} holds other files, or a run with other data or settings; choose a new output folder, "
                "or remove this one to start again."
            )
        self.bos_before_chats = (path / CHECKPOINT).exists() and was_trained_with_bos(mark)  # A run ends as it began.

    @property
    def finished(self) -> bool:
        return (self.path / RECORD).exists()

    def claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / CHECKPOINT).exists():
            (self.path / FINGERPRINT).write_text(f"{self._fingerprint} {FINGERPRINT_FORMAT}")

    def save(self, step: int, weights: list[torch.Tensor], parts: list[Any]) -> None:
        with replacing(self.path / CHECKPOINT) as draft:
            torch.save({"step": step, "weights": weights, "parts": [part.state_dict() for part in parts]}, draft)

    def restore(self, weights: list[torch.Tensor], parts: list[Any]) -> int:
        """The number of steps already taken."""
        if not (self.path / CHECKPOINT).exists():
            return 0
        state = torch.load(self.path / CHECKPOINT, map_location="cpu", weights_only=True)
        for weight, saved in zip(weights, state["weights"], strict=True):
            weight.data.copy_(saved)
        for part, saved in zip(parts, state["parts"], strict=False):  # a loss scaler exists only in float16
            part.load_state_dict(saved)
        return state["step"]
