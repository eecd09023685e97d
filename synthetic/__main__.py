"""python -m synthetic EXPERIMENT [--preset quick|standard|paper] [--out DIR]"""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, get_args

import joblib
import torch
import typer

from synthetic.lab import Lab
from synthetic.presets import PRESETS

Experiment = Literal[
    "lemma1", "pretraining-bias", "prediction-bias", "debias", "instruments", "nonlinear", "contamination", "all"
]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    experiment: Experiment,
    preset: Annotated[Literal["quick", "standard", "paper"], typer.Option(help="paper is meant for a GPU.")] = "quick",
    out: Annotated[Path | None, typer.Option(help="By default runs/synthetic/PRESET.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="By default one for each core, or one on a GPU.")] = None,
) -> None:
    """Check a claim of the paper on synthetic transformers. Writes a CSV, a figure and the settings; resumes."""
    device = "cuda" if torch.cuda.is_available() else "cpu"  # MPS lacks the float64 that scoring uses
    folder = out or Path("runs", "synthetic", preset)
    lab = Lab(PRESETS[preset], folder, device, workers or (joblib.cpu_count() if device == "cpu" else 1))
    folder.mkdir(parents=True, exist_ok=True)
    for name in get_args(Experiment)[:-1] if experiment == "all" else [experiment]:
        module = import_module(f"synthetic.experiments.{name.replace('-', '_')}")
        records = module.run(lab)
        records.to_csv(folder / f"{name}.csv", index=False)
        module.plot(records).savefig(folder / f"{name}.png", dpi=100)
        settings = {
            "experiment": name,
            "preset": {"name": preset, **asdict(lab.preset)},
            "seeds": sorted(map(int, records["seed"].unique())),
            "device": device,
            "torch": torch.__version__,
        }
        (folder / f"{name}.json").write_text(json.dumps(settings, indent=2) + "\n")
        summary = module.summary(records).to_string(float_format="{:.3g}".format)
        print(f"{name}: means over seeds\n{summary}\nSee {folder / name}.csv, .png and .json\n")


if __name__ == "__main__":
    try:
        app()
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
