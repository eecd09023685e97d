"""How much of the paper's grid a run covers."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, get_args

from synthetic.generators import Distribution, Family, Link
from synthetic.nonlinear import Activation
from synthetic.training import LinearSchedule, NonlinearSchedule

STRENGTHS = (0.5, 1.0, 1.5, 2.0)
DEPTHS = (1, 3, 5, 7)
SIZES = (20, 32, 48, 60, 64, 128)  # the paper's sample ratios, against its batch, are 32, 48, 64 and 128 examples


class NonlinearCase(NamedTuple):
    family: Family = "poly"
    layers: int = 3
    activation: Activation = "relu"
    strength: float = 1.0
    link: Link = "linear"


@dataclass(frozen=True)
class Preset:
    seeds: int  # of the linear models
    prompts: int  # on which each model is scored
    sizes: tuple[int, ...]  # of the clean set
    linear_cases: tuple[tuple[Distribution, float], ...]  # with their strength
    linear: LinearSchedule
    instrument_depths: tuple[int, ...]
    instruments: LinearSchedule
    nonlinear_seeds: int
    nonlinear_cases: tuple[NonlinearCase, ...]
    contaminated: NonlinearCase
    nonlinear: NonlinearSchedule


_ISOTROPIC: tuple[tuple[Distribution, float], ...] = tuple(("isotropic", strength) for strength in STRENGTHS)
_FAMILIES: tuple[Family, ...] = ("poly", "mlp", "softmax")
_LINKS: tuple[Link, ...] = ("linear", "square")

PRESETS = {
    "quick": Preset(
        seeds=1,
        prompts=2000,
        sizes=(20, 60),
        linear_cases=_ISOTROPIC,
        linear=LinearSchedule(steps=900, batch=500, pool=10_000),
        instrument_depths=(3,),
        instruments=LinearSchedule(steps=600, batch=256, pool=4000),
        nonlinear_seeds=1,
        nonlinear_cases=(NonlinearCase("poly"), NonlinearCase("mlp")),
        contaminated=NonlinearCase("poly"),
        nonlinear=NonlinearSchedule(steps=1000, batch=64, width=32, rounds=1),
    ),
    "standard": Preset(
        seeds=5,
        prompts=2000,
        sizes=SIZES,
        linear_cases=(*_ISOTROPIC, ("correlated", 1.0), ("gamma", 1.0)),
        linear=LinearSchedule(steps=900, batch=500, pool=10_000),
        instrument_depths=(3, 5, 7),
        instruments=LinearSchedule(steps=600, batch=256, pool=4000),
        nonlinear_seeds=1,
        nonlinear_cases=(
            *(NonlinearCase(layers=layers) for layers in reversed(DEPTHS)),
            NonlinearCase("mlp"),
            NonlinearCase("softmax"),
            NonlinearCase("mlp", activation="elu"),
            NonlinearCase("mlp", strength=0.5),
            NonlinearCase("mlp", strength=2.0),
            NonlinearCase("mlp", link="square"),
        ),
        contaminated=NonlinearCase(layers=5),
        nonlinear=NonlinearSchedule(steps=2000, batch=64, width=32, rounds=4),
    ),
    "paper": Preset(
        seeds=5,
        prompts=10_000,
        sizes=SIZES,
        linear_cases=tuple(product(get_args(Distribution), STRENGTHS)),
        linear=LinearSchedule(steps=9000, batch=20_000, pool=20_000),
        instrument_depths=(3, 5, 7),
        instruments=LinearSchedule(steps=9000, batch=20_000, pool=20_000),
        nonlinear_seeds=5,
        nonlinear_cases=tuple(
            NonlinearCase(*case) for case in product(_FAMILIES, DEPTHS, get_args(Activation), STRENGTHS, _LINKS)
        ),
        contaminated=NonlinearCase(layers=5),
        nonlinear=NonlinearSchedule(steps=20_000, batch=256, width=64, rounds=4),
    ),
}
