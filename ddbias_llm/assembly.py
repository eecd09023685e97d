"""From a pipeline's arguments to a predictor: checking that they go together, and loading what they name."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from numbers import Integral
from types import SimpleNamespace
from typing import Any, TypeVar

from ddbias_llm.data.examples import Confounded, Examples
from ddbias_llm.data.rows import check_within
from ddbias_llm.errors import InputError, check_choice, check_count, warn
from ddbias_llm.models.backend import ROUNDING, Backend
from ddbias_llm.models.language_model import NumberLearner
from ddbias_llm.models.prompts.settings import PromptSettings
from ddbias_llm.models.scorers import Reader
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.server import Server
from ddbias_llm.predictor import DEFAULT_NEIGHBOURS, Predictor

Loaded = TypeVar("Loaded")

MAX_SHOWN_EXAMPLES = 500
LOADING = ("tokenizer", "device", "device_map", "dtype", "revision")
METHOD = ("first_pass", "second_pass", "neighbours", "seed")


class Assembly:
    """`loaded` keeps models for a pipeline and its clones. Torch is imported last, so that no mistake waits for it."""

    def __init__(self, arguments: dict[str, Any], loaded: dict[Any, Any]) -> None:
        self._given, self._loaded = SimpleNamespace(**arguments), loaded
        self._loading = {name: arguments[name] for name in LOADING}
        self.method = {name: arguments[name] for name in METHOD}

    @property
    def settings(self) -> PromptSettings:
        given = self._given
        own = PromptSettings(given.template, given.instruction, given.scale, given.step, given.label_range)
        return own.over(self._once(PromptSettings.recorded, given.model, revision=given.revision))

    def fitted(self, examples: Examples, said: set[str], confounded: Any = None) -> Predictor:
        given = self._given
        if len(examples.rows) > MAX_SHOWN_EXAMPLES and (given.first_pass == "context" or given.neighbours == "all"):
            raise InputError(
                f"first_pass='context' and neighbours='all' show every clean example, and take at most "
                f"{MAX_SHOWN_EXAMPLES}; there are {len(examples.rows)}. Use the defaults, or fewer examples."
            )
        if confounded is not None and given.second_pass == "prompt":
            raise InputError("confounded rows guide 'solve', so they do not apply with second_pass='prompt'.")
        predictor = self.unfitted(examples, said, scored=examples.scores is not None)
        if confounded is not None:
            confounded = Confounded.of(confounded, predictor.fields, examples, given.seed)
        if examples.scores is not None:
            examples = replace(examples, scores=predictor.reader.prompt.in_label_units(examples.scores))
        predictor.fit(examples.merged(), confounded, **self.method)
        return predictor

    def unfitted(self, examples: Examples | None, said: set[str], *, scored: bool = False) -> Predictor:
        """Ready for the `examples`, if there will be any."""
        given = self._given
        self._check(scored)
        prompt = self.settings.resolve(examples.labels if examples else None, said)
        if examples:
            check_within(examples.labels, examples.names, *prompt.label_range)
        numbers = embed = None
        rounding = ROUNDING["half" if isinstance(given.embedder, ServedModel) else "float32"]
        if given.model is not None:
            model = self._server(examples is not None) if isinstance(given.model, ServedModel) else self._local()
            numbers = NumberLearner(
                model, prompt.wording, prompt.scale, label_range=prompt.label_range, batch_size=given.batch_size
            )
            rounding = max(rounding, model.rounding)
        if given.embedder is not None:
            from ddbias_llm.features.encoder import as_embed

            embed = self._once(as_embed, given.embedder, device=given.device)
        return Predictor(Reader(prompt, numbers, embed, scored, rounding), said)

    def _local(self) -> Backend:
        from ddbias_llm.models.local.loading import load_model

        return self._once(load_model, self._given.model, **self._loading)

    def _server(self, fitting: bool) -> Backend:
        given = self._given
        server = self._once(Server, given.model, features=given.embedder is None)
        if fitting and given.embedder is None and not server.has_states:
            remedy = "Give an embedder (--embedder), such as sentence-transformers/all-MiniLM-L6-v2."
            if given.second_pass == "auto":
                warn(f"The server gives no hidden states, so the correction only recalibrates its numbers. {remedy}")
            elif given.second_pass == "solve" or given.neighbours != "all":
                raise InputError(f"The server gives no hidden states, which 'solve' and neighbours need. {remedy}")
        return server

    def _check(self, scored: bool) -> None:
        given = self._given
        if scored and given.first_pass == "context":
            raise InputError("first_pass='context' does not apply where your own scores are the first pass.")
        if given.model is None and (not scored or given.embedder is None or given.second_pass == "prompt"):
            raise InputError("A model is needed, unless you give scores and an embedder and do not ask for 'prompt'.")
        if given.model is None or isinstance(given.model, ServedModel):
            for name, value in (self._loading | {"batch_size": given.batch_size}).items():
                if value is not None and not (name == "device" and given.embedder is not None):
                    raise InputError(f"{name} applies to a model that runs in this process, and there is none.")
        check_choice("first_pass", given.first_pass, ("alone", "context"))
        check_choice("second_pass", given.second_pass, ("auto", "prompt", "solve"))
        if given.neighbours != "all":
            check_count("neighbours", given.neighbours, alternative=", or 'all'")
        if given.batch_size is not None:
            check_count("batch_size", given.batch_size)
        if not (isinstance(given.seed, Integral) and 0 <= int(given.seed) < 2**32):
            raise InputError(f"seed={given.seed!r} must be a whole number from 0 to 2**32 - 1.")
        if given.second_pass == "solve" and given.neighbours != DEFAULT_NEIGHBOURS:
            warn(f"neighbours={given.neighbours!r} has no effect with second_pass='solve', which shows no examples.")

    def _once(self, load: Callable[..., Loaded], source: Any, **options: Any) -> Loaded:
        key = (load, *(part if isinstance(part, Hashable) else id(part) for part in (source, *options.values())))
        if key not in self._loaded:
            self._loaded[key] = load(source, **options)
        return self._loaded[key]
