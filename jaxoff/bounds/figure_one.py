"""Figure 1: the bias that dependence between samples gives the sample mean."""

import numpy as np

from jaxoff.data.arrays import Array, ArrayLike, namespace, promoting
from jaxoff.data.checks import number

_NODES = 200


@promoting
def figure_one_mean(
    sigma: ArrayLike, num_episodes: ArrayLike = 1, discount: ArrayLike = 1
) -> Array:
    """Return the mean of the sample-mean estimate of `sigma` in `jo.envs.figure_one`.

    For N episodes it is the integral of N g^(N-1) sigma / (sigma + (1 - sigma) g) over g from
    1 - discount to 1, where no sample gives the estimate 0. For one episode at discount 1 that
    is -sigma ln(sigma) / (1 - sigma).

    >>> print(f"{jo.bounds.figure_one_mean(0.5):.4f}")
    0.6931
    """
    sigma, discount = number("sigma", sigma, 0, 1, "(]"), number("discount", discount, 0, 1)
    count = number("num_episodes", num_episodes, 1, np.inf, "[)")
    xp = namespace(sigma, count, discount)
    sigma, count, discount = (x[..., None] for x in xp.broadcast_arrays(sigma, count, discount))
    # With g = exp(-y / N) the integrand is smooth for every N, and beyond `far` it is negligible.
    far, endless = 40 - xp.log(sigma), discount == 1
    end = xp.where(
        endless, far, xp.minimum(far, -count * xp.log1p(-xp.where(endless, 0, discount)))
    )
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    y = end * (nodes + 1) / 2
    terms = xp.exp(-y) * sigma / (sigma + (1 - sigma) * xp.exp(-y / count))
    return (end / 2 * weights * terms).sum(axis=-1)
