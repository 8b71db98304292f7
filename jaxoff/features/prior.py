"""The ridge, as a normal prior whose variances are fitted by marginal likelihood."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxoff.features.basis import CONSTANT

_ROUNDS = 4
_LIMITS = 1e-6, 1e6


class Prior(NamedTuple):
    """For each kind of function, a coefficient's variance over that of the noise.

    A coefficient is a part that all actions share, plus one that is the action's own.
    """

    shared: Float[np.ndarray, " 4"] = np.array([1e12, 1, 1, 10])
    own: Float[np.ndarray, " 4"] = np.array([1e4, 0.1, 0.1, 1])

    def ridge(self, groups: Int[np.ndarray, " K"], actions: int) -> Float[np.ndarray, "D D"]:
        """Return the inverse of the coefficients' covariance."""
        shared, own, mean = (
            self.shared[groups],
            self.own[groups],
            np.full((actions,) * 2, 1 / actions),
        )
        apart = np.kron(np.eye(actions) - mean, np.diag(1 / own))
        return apart + np.kron(mean, np.diag(1 / (own + actions * shared)))


class Regression(NamedTuple):
    """A regression of r + discount * v(s'): the sum of phi times that, and the noise's variance."""

    moment: Float[np.ndarray, " D"]
    noise: float


def fitted(
    gram: Float[np.ndarray, "D D"], regressions: Sequence[Regression], groups: Int[np.ndarray, " K"]
) -> Prior:
    """Run MacKay's updates, on all the regressions together."""
    prior, size = Prior(), len(groups)
    actions = len(gram) // size
    moments = np.stack(
        [x.moment / np.sqrt(x.noise) for x in regressions if x.noise > 0] or [0 * gram[0]]
    )
    for _ in range(_ROUNDS):
        ridge = prior.ridge(groups, actions)
        posterior = inverse(gram + ridge)
        pull = (moments @ posterior @ ridge).reshape(len(moments), actions, size)
        # The prior ties together only the actions' coefficients of one function.
        own, spread = (
            np.einsum("akbk->kab", x.reshape(actions, size, actions, size))
            for x in (ridge, posterior)
        )
        expected = own - own @ spread @ own
        prior = Prior(
            _updated(
                prior.shared,
                groups,
                (pull.sum(axis=1) ** 2).mean(axis=0),
                expected.sum(axis=(1, 2)),
            ),
            _updated(
                prior.own, groups, (pull**2).sum(axis=1).mean(axis=0), np.einsum("kaa->k", expected)
            ),
        )
    return prior


def _updated(
    variances: Float[np.ndarray, " 4"],
    groups: Int[np.ndarray, " K"],
    found: Float[np.ndarray, " K"],
    expected: Float[np.ndarray, " K"],
) -> Float[np.ndarray, " 4"]:
    """Scale each variance by how hard the data pull on it, over how hard they would by chance."""
    found, expected = (np.bincount(groups, x, len(variances)) for x in (found, expected))
    free = (expected > 0) & (np.arange(len(variances)) != CONSTANT)
    return np.where(
        free, np.clip(variances * found / np.where(free, expected, 1), *_LIMITS), variances
    )


def inverse(matrix: Float[np.ndarray, "D D"]) -> Float[np.ndarray, "D D"]:
    """Invert a positive definite matrix."""
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(matrix.T)
    if failed:
        raise ValueError("the features are too alike, or too large, for float64")
    upper = lapack.dpotri(factor)[0]
    return upper + np.triu(upper, 1).T
