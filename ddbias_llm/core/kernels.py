"""The kernels that the solver averages over. Their settings were chosen on CEBaB's dev split."""

from collections.abc import Iterator

import numpy as np

from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.learner import Array, Flags, Output

WIDTH = 4.0  # of the RBF kernels, in mean squared distances: nearly linear, but bounded far from the clean set
LATER_VIEW_SHARES = (0.0, 0.3)
LINE_VARIANCES = (0.1, 3.0)  # of a shift and a slope on the first pass; a wholly free line is costly without bias
GUIDE_VARIANCE = 1.0
MANY_EXAMPLES = 500  # past this, a setting costs much and choosing among them gains little


class Kernels:
    """Each adds a line in the first pass to an RBF kernel on the features, plain or squared.

    Squaring the kernel matrix favours the few directions in which the clean examples differ most, which is where a
    bias that the model has learned tends to lie. Where `fix_slope` [batch] is set, the line is only a shift.
    A `guide` [batch, h] adds a slope along that direction of the features.
    """

    def __init__(self, clean: Output, fix_slope: Flags, guide: Array | None = None) -> None:
        few = clean.values.shape[1] <= MANY_EXAMPLES
        self._shares = (LATER_VIEW_SHARES if few else LATER_VIEW_SHARES[-1:]) if len(clean.views) > 1 else (0.0,)
        self._variances = LINE_VARIANCES if few else LINE_VARIANCES[-1:]
        self._guide = guide
        lines = self._lines(clean)
        self._centre, spread = lines.mean(-1, keepdims=True), lines.std(-1, keepdims=True)
        self._per_unit = np.divide(1, spread, out=np.zeros_like(spread), where=~fix_slope[:, None] & (spread > 1e-9))
        self._clean_z = (lines - self._centre) * self._per_unit

        self._geometry = Geometry(clean)
        self._means, self._squaring = [], []
        for similarity in self._similarities(clean):
            self._means.append(similarity.mean(1, keepdims=True))
            centred = similarity - self._means[-1]
            same_trace = np.einsum("bii->b", centred) / np.einsum("bij,bij->b", centred, centred).clip(min=1e-12)
            self._squaring.append(centred * same_trace[:, None, None])

    def of(self, output: Output) -> Iterator[Array]:
        """Each kernel between `output` and the clean examples, [batch, m, n]."""
        z = (self._lines(output) - self._centre) * self._per_unit
        slope, *guided = z[..., None] * self._clean_z[:, :, None, :]
        lines = [variance * (1 + slope) + GUIDE_VARIANCE * sum(guided) for variance in self._variances]
        for similarity, mean, squaring in zip(self._similarities(output), self._means, self._squaring, strict=True):
            centred = similarity - mean
            for kernel in (centred, centred @ squaring):
                yield from (kernel + line for line in lines)

    def _similarities(self, output: Output) -> Iterator[Array]:
        """For each mixture of the views, less each row's mean."""
        first, *later = WIDTH * np.exp(-self._geometry.distances(output) / WIDTH)
        for share in self._shares:
            mixed = (1 - share) * first + share * np.mean(later, axis=0) if share else first
            yield mixed - mixed.mean(-1, keepdims=True)

    def _lines(self, output: Output) -> Array:
        """The first pass and, if there is a guide, the place along it: [1 or 2, batch, m]."""
        if self._guide is None:
            return output.values[None]
        return np.stack([output.values, np.einsum("bmh,bh->bm", np.asarray(output.features), self._guide)])
