"""What the experiments' figures have in common."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ("#D55E00", "#E69F00", "#0072B2", "#56B4E9", "#009E73", "#CC79A7", "#000000")  # Okabe and Ito's
MARKERS = "osD^vPX"


def panels(title: str, rows: int, columns: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(3.6 * columns, 2.9 * rows + 0.9), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False)


def lines(axes: Axes, records: pd.DataFrame, x: str, y: str, by: str, **settings: Any) -> None:
    """The mean of `y` against `x` for each value of `by`, with its standard deviation over seeds.

    A name keeps its colour throughout a figure.
    """
    known = list(dict.fromkeys(bars.get_label() for panel in axes.figure.axes for bars in panel.containers))
    for name, own in records.groupby(by, sort=False):
        known += [] if str(name) in known else [str(name)]
        index, values = known.index(str(name)) % len(COLOURS), own.groupby(x)[y]
        style: dict[str, Any] = {"color": COLOURS[index], "marker": MARKERS[index], "markersize": 4, "capsize": 2}
        axes.errorbar(values.mean().index, values.mean(), values.std().fillna(0), label=str(name), **style)
    axes.set(**{"xlabel": x, "ylabel": y, **settings})
    axes.spines[["top", "right"]].set_visible(False)


def with_legend(figure: Figure) -> Figure:
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=min(len(entries), 4), frameon=False)
    return figure
