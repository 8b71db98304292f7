"""How far a row of observed frequencies can be from the law that it was drawn from."""

import math

import numpy as np
from jaxtyping import Float

from jaxoff.data.arrays import Array, ArrayLike, namespace, promoting
from jaxoff.data.checks import number


def log_subsets(size: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return ln(2^size - 2), for the subsets that are neither empty nor full; ln 2 below size 2."""
    xp = namespace(size)
    size = xp.maximum(size, 2)
    return size * math.log(2) + xp.log1p(-xp.exp2(1 - xp.minimum(size, 100)))


@promoting
def l1_radius(num_samples: ArrayLike, num_outcomes: ArrayLike, delta: ArrayLike) -> Array:
    """Bound the L1 error of frequencies at all sample counts at once, with probability 1 - delta.

    For m samples of K outcomes it is sqrt(2 (m + 1) ln((2^(K-1) - 1) sqrt(m + 1) / delta)) / m,
    and at most 2. Unlike Lemma 3's threshold, it may be read at a count that depends on the
    samples. It comes from a normal mixture of Hoeffding's supermartingales.

    >>> print(f"{jo.bounds.l1_radius(100, 5, 0.05):.4f}")
    0.4023
    """
    count = number("num_samples", num_samples, 0, np.inf, "[)")
    size = number("num_outcomes", num_outcomes, 1, np.inf, "[)")
    delta = number("delta", delta, 0, 1, "()")
    xp = namespace(count, size, delta)
    level = log_subsets(size) + xp.log1p(count) / 2 - xp.log(2 * delta)
    radius = xp.sqrt(2 * (count + 1) * level) / xp.where(count == 0, 1, count)
    return xp.where(count == 0, 2 + 0 * radius, xp.minimum(radius, 2)) * (size > 1)
