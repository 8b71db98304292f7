"""Quantiles of the normal and Student laws, for a fixed confidence and traced freedom."""

import functools
import statistics

import numpy as np
from jaxtyping import Float

from jaxoff.data.arrays import Array, namespace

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
    # With t = sqrt(freedom) / tan(angle), the angle's density is sin(angle) ** (freedom - 1).
    edges = np.linspace(0, np.pi / 2, 2049)
    density = np.sin((edges[1:] + edges[:-1]) / 2)[None] ** (_FREEDOM[:, None] - 1)
    tails = np.pad(density.cumsum(axis=1), [(0, 0), (1, 0)])
    angles = [np.interp(1 - confidence, tail / tail[-1], edges) for tail in tails]
    return np.log(np.append(normal_quantile(confidence), np.sqrt(_FREEDOM) / np.tan(angles)))
