"""Quantiles of the normal and Student laws, for a fixed confidence and traced freedom."""

import functools
import statistics

import numpy as np
from jaxtyping import Float

from jaxoff.runtime import Array, namespace

_FREEDOM = 1 / np.linspace(1 / 128, 1, 128)


def normal_quantile(confidence: float) -> float:
    """Return the z for which a standard normal lies in (-z, z) with this probability."""
    return -statistics.NormalDist().inv_cdf((1 - confidence) / 2)


def student_quantile(confidence: float, freedom: Float[Array, ""]) -> Float[Array, ""]:
    """Return the same for Student's law, to about four digits. Freedom below 1 counts as 1."""
    xp, grid = namespace(freedom), np.append(0, 1 / _FREEDOM).astype(freedom.dtype)
    table = _log_quantiles(confidence).astype(freedom.dtype)
    return xp.exp(xp.interp(1 / xp.maximum(freedom, 1), grid, table)).astype(freedom.dtype)


@functools.lru_cache(maxsize=64)
def _log_quantiles(confidence: float) -> Float[np.ndarray, " F+1"]:
    from scipy.special import stdtrit

    quantiles = -stdtrit(_FREEDOM, (1 - confidence) / 2)
    return np.log(np.append(normal_quantile(confidence), quantiles))
