"""What small samples need beyond the delta method. docs/intervals.md derives each function.

A *margin* is how far an interval reaches down and up from its estimate.
"""

import functools
import statistics

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, divide, namespace

OUTWARD = np.array([-1, 1], np.int8)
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
def _log_quantiles(confidence: float) -> Float[np.ndarray, " F"]:
    """JAX has no Student quantile, so a traced freedom is looked up in this table."""
    from scipy.special import stdtrit

    quantiles = -stdtrit(_FREEDOM, (1 - confidence) / 2)
    return np.log(np.append(normal_quantile(confidence), quantiles))


def leverage(share: Float[Array, " T"]) -> Float[Array, " T"]:
    return divide(1, namespace(share).sqrt(1 - share))


def degrees_of_freedom(parts: Float[Array, " N"], num_clusters: Int[Array, ""]) -> Float[Array, ""]:
    xp, squares = namespace(parts, num_clusters), parts**2
    clusters = xp.maximum(num_clusters - 1, 1).astype(parts.dtype)
    inverse = xp.maximum((squares**2).sum() / 3, squares.sum() ** 2 / clusters)
    return 1 / xp.maximum(inverse, 1e-9)


def skewness(parts: Float[Array, " N"], confidence: float) -> Float[Array, " 2"]:
    shift = (parts**2 * parts).sum() * (2 * normal_quantile(confidence) ** 2 + 1) / 6
    return namespace(shift).maximum(OUTWARD * shift, 0)


def bessel(size: Array) -> Array:
    return namespace(size).where(size >= 2, divide(size, size - 1), 1)


def single_step_variance(error: Array, size: Array) -> Array:
    return divide(error**2, size) * ((size > 0) & (size < 2))


def single_cluster_variance(variances: Array, size: Array, alone: Array, clustered: bool) -> Array:
    return alone * variances * (size if clustered else 1)


def stepwise_floor(by_cluster: Array, by_step: Array) -> Array:
    return namespace(by_cluster, by_step).maximum(by_cluster, by_step)


def end_margin(margin: Array, variance: Array, ends: Array) -> Array:
    """Scale."""
    xp = namespace(margin, variance, ends)
    return xp.where(variance > 0, margin * xp.sqrt(divide(ends, variance)), 0)


def resampling_factor(freedom: Array) -> Array:
    return namespace(freedom).sqrt((freedom + 2) / freedom)


def missable(samples: Float[Array, "*shape"], confidence: float) -> Float[Array, "*shape"]:
    level = float(np.log((1 - confidence) / 2))
    return -namespace(samples).expm1(divide(level, samples)) * (samples > 0)


def typical_miss(effect: Array, margin: Array) -> Array:
    return effect - margin / 2


def extreme_miss(effect: Array, margin: Array) -> Array:
    return effect - 4 * margin


def trusted_margin(margin: Array, num_returns: Array) -> Array:
    return margin * namespace(num_returns).clip(num_returns / 5 - 1, 0, 1)


def missed_action(effect: Array, chance: Array) -> Array:
    return namespace(effect, chance).where(chance > 0, chance * effect, 0).max(axis=1)


def stretched(ends: Array, number: Array) -> Array:
    margin = (ends[1] - ends[0]) * (40 ** (1 / namespace(number).maximum(number, 3)) - 1)
    return ends + margin * OUTWARD


def opened(seen: Array, stated: Array) -> Float[Array, " 2"]:
    xp, size = namespace(seen, stated), abs(seen).max()
    flat = seen[1] - seen[0] <= np.finfo(seen.dtype).eps ** 0.75 * size
    return xp.where(flat, xp.clip(seen + size * OUTWARD, stated[0], stated[1]), seen)


def accidental(visits: Array, rate: Array) -> Bool[Array, "S A"]:
    return (1 - rate) ** visits > 1e-3
