"""How a model is asked for its number, from arguments or from the record that fine-tuning leaves in its folder."""

import json
import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddbias_llm.core.learner import Array
from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.choices import Choices
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.scale import Scale, check_range
from ddbias_llm.errors import InputError, require, warn
from ddbias_llm.models.prompts.wording import Wording, escape

DEFAULT_SCALE = (1, 5)
YES_OR_NO = (0, 1)  # Labels with only these values are verdicts, whose scale is no guess.
GUESSED = "no scale"  # the topic of that warning
RECORD = "ddbias_prompt.json"
RECORD_FORMAT = 2  # it adds `choices`; a record without them is still written in the first


class ResolvedPrompt(NamedTuple):
    wording: Wording
    scale: AnswerSpace
    label_range: tuple[float, float]

    @property
    def open_ended(self) -> bool:
        """Whether labels and scores may lie beyond the ends of the scale."""
        return False

    @property
    def bounds(self) -> tuple[float, float]:
        """What no label can lie beyond."""
        return (-math.inf, math.inf) if self.open_ended else self.label_range

    def score_reader(self, pattern: str | None) -> ReplyReader:
        """Make the reader of a judge's scores, which may hold a choice's value in place of its word."""
        reader = replace(self.scale.reader(pattern), numerals=True)
        reads_shares = (self.scale.low, self.scale.high) == YES_OR_NO  # such as 80%, which any other would take for 80
        return reader.on_any_scale() if self.open_ended and not reads_shares else reader

    def in_label_units(self, scores: Array) -> Array:
        """Numbers on the scale, or beyond it, mapped linearly."""
        low, high = self.label_range
        return low + (scores - self.scale.low) * ((high - low) / (self.scale.high - self.scale.low))

    def as_settings(self, given: "PromptSettings") -> "PromptSettings":
        """`given` with every default spelled out, since a later release may change those."""
        worded = given.template is not None or given.instruction is not None
        instruction = given.instruction if worded else escape(self.wording.header.strip())
        return replace(given, instruction=instruction, **self.scale.arguments())


class GuessedPrompt(ResolvedPrompt):
    """One whose scale nobody stated. The guess gives the units, but its ends are no bounds."""

    @property
    def open_ended(self) -> bool:
        return True


@dataclass(frozen=True)
class PromptSettings:
    """The arguments of the same names of `DDbiasPipeline`."""

    template: str | None = None
    instruction: str | None = None
    scale: tuple[float, float] | None = None
    step: float | None = None
    label_range: tuple[float, float] | None = None
    choices: Any = None

    @classmethod
    def recorded(cls, model: Any, revision: str | None = None) -> "PromptSettings":
        """What a model's folder or Hub repository records, if anything."""
        path = find_file(os.fspath(model), RECORD, revision) if isinstance(model, str | os.PathLike) else None
        if path is None:
            return cls()
        try:
            record = json.loads(path.read_text(encoding="utf-8-sig"))
            if record.pop("format") <= RECORD_FORMAT:
                return cls(**record)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}); restore or remove it.") from error
        raise InputError(f"{path} was written by a newer ddbias-llm; upgrade to use this model.")

    def as_record(self) -> str:
        """The text of a `RECORD`."""
        return json.dumps({"format": 1 if self.choices is None else RECORD_FORMAT, **self.as_dict()}, indent=2) + "\n"

    def as_dict(self) -> dict[str, Any]:
        """Records and unfinished training runs depend on this."""
        return {name: value for name, value in asdict(self).items() if name != "choices" or value is not None}

    def over(self, defaults: "PromptSettings") -> "PromptSettings":
        """These settings, with the wording and the answers each taken from `defaults` where they are not given."""
        settings = self
        if self.template is None and self.instruction is None:
            settings = replace(settings, template=defaults.template, instruction=defaults.instruction)
        if self.scale is None and self.choices is None:
            unset = [name for name in ("scale", "step", "label_range", "choices") if getattr(self, name) is None]
            settings = replace(settings, **{name: getattr(defaults, name) for name in unset})
        return settings

    @property
    def fields(self) -> tuple[str, ...]:
        return Wording.of(self.template, self.instruction, Scale.of(DEFAULT_SCALE)).fields

    @property
    def states_range(self) -> bool:
        """Or else it is guessed."""
        return any(given is not None for given in (self.scale, self.choices, self.label_range))

    @property
    def label_reader(self) -> ReplyReader:
        if not self.states_range:
            return ReplyReader()
        prompt = self.resolve(warned={GUESSED})
        words = [(word, float(prompt.in_label_units(np.array(value)))) for word, value in prompt.scale.reader().words]
        return ReplyReader(*prompt.label_range, words)

    def resolve(self, labels: Array | None = None, warned: set[str] | None = None) -> ResolvedPrompt:
        scale: AnswerSpace
        if self.choices is None:
            scale = Scale.of(self._guess_scale(labels, warned) if self.scale is None else self.scale, self.step)
        elif self.scale is None and self.step is None:
            scale = Choices.of(self.choices)
        else:
            raise InputError("choices take the place of scale and step; give one or the other.")
        ends = (scale.low, scale.high)
        label_range = ends if self.label_range is None else check_range("label_range", self.label_range)
        is_yes_or_no = labels is not None and np.isin(labels, YES_OR_NO).all()
        kind = ResolvedPrompt if self.states_range or is_yes_or_no else GuessedPrompt
        return kind(Wording.of(self.template, self.instruction, scale), scale, label_range)

    def _guess_scale(self, labels: Array | None, warned: set[str] | None) -> tuple[float, float]:
        low, high = map(float, DEFAULT_SCALE)
        origin = "by default"
        if self.label_range is not None:
            (low, high), origin = check_range("label_range", self.label_range), "from label_range"
        elif labels is not None:
            low, high, origin = math.floor(labels.min()), math.ceil(labels.max()), "from the labels"
            if low == high:
                raise InputError(f"All labels are {low}, so they do not reveal the scale; set scale (--scale).")
        message = f"No scale was given, so it is {low:.12g} to {high:.12g}, {origin}. Set scale to be sure."
        warn(message, once=warned, topic=GUESSED)
        return low, high


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """A file of a model folder or Hub repository, if it has one."""
    if Path(name).is_dir():
        return path if (path := Path(name, filename)).is_file() else None
    require("huggingface_hub", "A model from the Hub")
    from huggingface_hub import hf_hub_download  # slow to import, and most work without a model never gets here

    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except (OSError, ValueError):  # if the fault is more than a missing file, loading the weights will report it
        return None
