"""What each correction of the interval becomes when it is removed."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import numpy as np

from jaxoff.intervals import corrections

NEUTRAL = {
    "leverage": lambda share: 1 + 0 * share,
    "bessel": lambda size: 1 + 0 * size,
    "single_step_variance": lambda error, size: 0 * size,
    "single_cluster_variance": lambda variances, alone, size: 0 * variances,
    "shared_cluster_variance": lambda variances, num_clusters: 0 * variances.sum(),
    "stepwise_floor": lambda by_cluster, by_step: by_cluster,
    "resampling_factor": lambda freedom: 1,
    "degrees_of_freedom": lambda parts, num_clusters: 1e9 + 0 * parts[0],
    "skewness": lambda parts, confidence: np.zeros(2),
    "typical_miss": lambda effect, margin: 0 * effect,
    "extreme_miss": lambda effect, margin, confidence: 0 * effect,
    "trusted_margin": lambda margin, num_returns, confidence: margin,
    "missed_action": lambda effect, chance: np.zeros(2),
    "explained_by_chance": lambda occupancy, steps: (0 * occupancy.sum(),) * 2,
    "unsampled_tilt": lambda excess, strength, noise, steps: 0 * excess,
    "stretched": lambda ends, number: ends,
    "opened": lambda seen, stated: seen,
    "unbounded": lambda margin, scaleless: margin,
    "accidental": lambda visits, rate: visits < 0,
}


@contextlib.contextmanager
def without(name: str | None) -> Iterator[None]:
    """Remove a correction. Code that was compiled earlier keeps it."""
    with mock.patch.object(corrections, name, NEUTRAL[name]) if name else contextlib.nullcontext():
        yield
