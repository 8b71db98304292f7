"""The default basis: a constant, the inputs, a network's units, and a kernel about some rows."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.features.network import WIDTH, Network

CONSTANT, LINEAR, UNITS, KERNEL = range(4)
_FLOOR = 0.02  # This share of the kernel's metric is spread over all directions alike.
_CANDIDATES = 2048
_SPANNED = 1e-4  # Float32 can add no centre once the others leave less of its variance.


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """K functions of F standardised inputs.

    Attributes:
        network: The network, if one was trained.
        metric: Takes inputs to the space in which the kernel measures distance.
        centres: The kernel's centres in that space, of which any first few are well spread.
        whitening: Mixes the kernel's functions, so that independent coefficients give its prior.
    """

    network: Network | None
    metric: Float[np.ndarray, "F F"]
    centres: Float[np.ndarray, "C F"]
    whitening: Float[np.ndarray, "C C"]

    @classmethod
    def of(
        cls,
        x: Float[np.ndarray, "T F"],
        network: Network | None,
        sensitivity: Float[np.ndarray, "F F"],
        num_centres: int,
    ) -> Self:
        """Stretch the inputs where the outputs are sensitive, and put centres at shuffled rows."""
        from scipy.linalg import solve_triangular

        spectrum, axes = np.linalg.eigh(sensitivity.astype(np.float64))
        lengths = np.sqrt(np.maximum(spectrum, 0) + 1e-30)
        metric = axes * np.sqrt(lengths / lengths.sum() + _FLOOR / len(lengths))
        # Two typical rows are then 1 apart.
        metric /= np.sqrt(2 * (x @ metric).var(axis=0).sum()) or 1
        rows = x[:_CANDIDATES] @ metric
        chosen, factor = _pivots(rows, num_centres)
        whitening = solve_triangular(factor, np.eye(len(chosen)))
        return cls(network, *(y.astype(np.float32) for y in (metric, rows[chosen], whitening)))

    def __call__(self, x: Float[np.ndarray, "T F"]) -> Float[np.ndarray, "T K"]:
        # The functions are whatever float32 makes of them. Only their sums need float64.
        plain = [np.ones_like(x[:, :1]), x] if self.network is None else [self.network.functions(x)]
        kernel = _matern(x @ self.metric, self.centres) @ self.whitening
        return np.concatenate([*plain, kernel], axis=1, dtype=np.float64)

    @property
    def groups(self) -> Int[np.ndarray, " K"]:
        """The kind of each function."""
        units = 0 if self.network is None else 2 * WIDTH
        sizes = 1, len(self.metric), units, len(self.centres)
        return np.repeat([CONSTANT, LINEAR, UNITS, KERNEL], sizes)

    @property
    def smaller(self) -> Bool[np.ndarray, "2 K"]:
        """Marks two smaller bases: half of the units and the centres, and all but the units."""
        groups = self.groups
        place = np.arange(len(groups)) - groups.searchsorted(groups)
        kernel = (groups == KERNEL) & (2 * place < len(self.centres))
        half = (groups <= LINEAR) | ((groups == UNITS) & (place % 2 == 0)) | kernel
        return np.stack([half, groups != UNITS])

    def behavior(self, x: Float[np.ndarray, "T F"]) -> Float[np.ndarray, "T A"]:
        """Return the network's log probabilities of the logger's actions."""
        from scipy.special import log_softmax

        assert self.network is not None
        return log_softmax(self.network.functions(x) @ self.network.logits.astype(float), axis=1)


def _matern(x: Float[np.ndarray, "T F"], y: Float[np.ndarray, "C F"]) -> Float[np.ndarray, "T C"]:
    """Return Matern's kernel of order 3/2, which asks for only one derivative."""
    r = x @ (-6 * y.T)
    r += 3 * (x**2).sum(axis=1, keepdims=True)
    r += 3 * (y**2).sum(axis=1)[None]
    np.sqrt(np.maximum(r, 0, out=r), out=r)
    return (1 + r) * np.exp(-r)


def _pivots(
    rows: Float[np.ndarray, "T F"], number: int
) -> tuple[list[int], Float[np.ndarray, "C C"]]:
    """Draw each centre in proportion to the variance that the others leave: a pivoted Cholesky."""
    random, left = np.random.default_rng(0), np.ones(len(rows))
    factor, chosen = np.zeros((number, len(rows))), []
    for k in range(number):
        if not (total := (left * (left > _SPANNED)).cumsum())[-1]:
            break
        chosen.append(int(total.searchsorted(random.random() * total[-1], "right")))
        pivot = chosen[-1]
        column = _matern(rows, rows[[pivot]])[:, 0] - factor[:k, pivot] @ factor[:k]
        factor[k] = column / np.sqrt(left[pivot])
        left -= factor[k] ** 2
    return chosen, factor[: len(chosen), chosen]
