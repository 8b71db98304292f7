"""The paper's results on single estimators: the bias of Figure 1, and Theorem 7."""

import numpy as np
from jaxtyping import Float

from jaxoff.bounds.lemmas import over
from jaxoff.data import checks
from jaxoff.data.checks import number
from jaxoff.runtime import Array, ArrayLike, namespace, promoting

_NODES = 200
MAX_SAMPLES = 10**6  # The exact error is a sum with a term for each possible count.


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


@promoting
def favored_mse_bound(
    num_samples: ArrayLike, probability: ArrayLike, *, printed: bool = False
) -> Array:
    """Bound the mean squared error for p > 1/2 and any number of outcomes.

    The bound is n (1 - p) / (n + sqrt(n))^2 + (4 p (1 - p))^(n / 2). The `printed` one has
    exp(-(2p - 1)^2 n / (12 (1 - p))) as its second term, and is false near p = 1.

    >>> print(f"{jo.bounds.favored_mse_bound(11, 0.9):.6f}")
    0.008995
    """
    n = number("num_samples", num_samples, 1, np.inf, "[)")
    p = number("probability", probability, 0.5, 1, "(]")
    if printed:
        wrong = namespace(n, p).exp(-over((2 * p - 1) ** 2 * n, 12 * (1 - p)))
    else:
        wrong = (4 * p * (1 - p)) ** (n / 2)
    return (1 - p) / (n**0.5 + 1) ** 2 + wrong


@promoting
def favored_mse(num_samples: int, probability: ArrayLike) -> Array:
    """Return the exact mean squared error with two outcomes, for up to a million draws.

    The sample mean's is p (1 - p) / n.

    >>> print(f"{jo.bounds.favored_mse(11, 0.9):.6f}")
    0.005427
    """
    n = checks.whole_number("num_samples", num_samples, 1)
    if n > MAX_SAMPLES:
        raise ValueError(f"num_samples is {n:,}, and the limit is {MAX_SAMPLES:,}")
    p = number("probability", probability, 0, 1)[..., None]
    xp, hits, certain = namespace(p), np.arange(n + 1.0), (p == 0) | (p == 1)
    estimate = (hits + n**0.5 * (1 + np.sign(2 * hits - n)) / 2) / (n + n**0.5)
    log_ways = np.append(0, np.log((n + 1 - hits[1:]) / hits[1:]).cumsum())
    p = xp.where(certain, 0.5, p)
    chance = xp.exp(log_ways + hits * xp.log(p) + (n - hits) * xp.log1p(-p))
    return xp.where(certain, 0, chance * (estimate - p) ** 2).sum(axis=-1) / chance.sum(axis=-1)


@promoting
def favored_threshold(num_samples: ArrayLike) -> Array:
    """Return n^2 / (n + sqrt(n))^2, the p above which the bound's first term beats the sample mean.

    The paper gives this as the admissible noise, 1 - p. It is poor below about 50 draws.

    >>> print(f"{jo.bounds.favored_threshold(100):.3f}")
    0.826
    """
    n = number("num_samples", num_samples, 1, np.inf, "[)")
    return n / (n**0.5 + 1) ** 2


@promoting
def favored_crossover(num_samples: int) -> Float[Array, ""]:
    """Return the exact p above which the estimator beats the sample mean, with two outcomes.

    Up to two draws the estimators are the same, and this is 1.

    >>> print(f"{jo.bounds.favored_crossover(11):.4f}")
    0.7654
    """
    n, low, high = checks.whole_number("num_samples", num_samples, 1), 0.5, 1.0
    while n > 2 and high - low > 1e-13:
        p = (low + high) / 2
        low, high = (low, p) if favored_mse(n, p) < p * (1 - p) / n else (p, high)
    return np.float64(high)
