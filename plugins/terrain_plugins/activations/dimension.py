"""How many directions the residual stream uses."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from terrain import Activations, Statistic, Tap, Undefined, Value, metric

if TYPE_CHECKING:
    from torch import Tensor

BAND = 96  # columns of the covariance that are multiplied out at a time


@metric(
    "residual",
    effective=Statistic("(Σλ)²/Σλ² over the eigenvalues of the tokens' covariance", 0.1, True, headline=7),
)
class dimension:
    """The effective dimension of the stream: the participation ratio of its covariance."""

    origin: Tensor  # near the mean, so that float32 sums of products do not cancel
    total: Tensor

    def __init__(self, tap: Tap) -> None:
        self.tokens = 0
        self.bands: list[Tensor] = []  # of the sum of x·xᵀ, from the diagonal on: it is symmetric

    def add(self, batch: Activations) -> None:
        values, width = batch.values, batch.values.shape[1]
        starts = range(0, width, BAND)
        if not self.tokens:
            self.origin, self.total = values.mean(0), values.new_zeros(width).double()
            self.bands = [values.new_zeros(min(BAND, width - start), width - start) for start in starts]
        shifted = values - self.origin
        self.tokens += len(values)
        self.total += shifted.sum(0)
        for start, band in zip(starts, self.bands, strict=True):
            band.addmm_(shifted[:, start : start + BAND].T, shifted[:, start:])

    def __iter__(self) -> Iterator[Value]:
        width, mean = len(self.total), self.total / self.tokens
        trace = squares = 0.0
        for start, band in zip(range(0, width, BAND), self.bands, strict=True):
            covariance = band.double() / self.tokens - mean[start : start + BAND, None] * mean[start:]
            trace += float(covariance.trace())
            squares += float(2 * covariance.square().sum() - covariance[:, :BAND].square().sum())
        if trace <= 1e-12 * float(self.origin.double().square().sum()):
            raise Undefined("all tokens are the same")
        freedom = self.tokens - 1
        chance = (width * freedom + 2) / (freedom + width + 1)
        yield Value("effective", trace**2 / squares, chance, 2 * chance**2 / (width * freedom))
