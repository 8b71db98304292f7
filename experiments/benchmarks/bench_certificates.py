"""The default certificate, with all three parts, on one large log and on many small ones."""

from collections.abc import Iterator

import jax
import numpy as np

import jaxoff as jo
from experiments.benchmarks import timing
from experiments.certificates import models
from jaxoff.intervals.problem import Settings
from jaxoff.workflows.shared.certify import certify


def rows() -> Iterator[timing.Row]:
    key, icu, lake = jax.random.key(0), models.sepsis(), models.lake()
    with jax.enable_x64():
        log = jo.sample_episodes(key, icu.mdp, icu.behavior, 17_000)
    counts, pairs = jo.count(log), np.count_nonzero(icu.target)
    settings = Settings(1, return_range=(0, 1))
    yield timing.compare(
        "One certificate, ICU-Sepsis, 17,000 episodes",
        lambda: certify(log, counts, icu.target, settings, num_pairs=pairs).interval,
        repeats=3,
    )
    method = jo.methods.certified_interval(return_range=(0, 1))
    yield timing.compare(
        "1,000 certificates, FrozenLake 4x4, 1,000 episodes each, sampling included",
        lambda: jo.study(key, *lake[:3], 1000, 1000, estimator=method, progress=False).lower,
        repeats=3,
    )
