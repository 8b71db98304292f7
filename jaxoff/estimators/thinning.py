"""Removes the bias of dependent samples by leaving most of them out.

A step that is left out is tallied like a discount stop: it keeps its reward and hides its outcome.
The counts are therefore not for the projected estimator, which reads stops as evidence.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes, check_episodes, pairs
from jaxoff.data.tally import count
from jaxoff.runtime import (
    Array,
    lookup,
    namespace,
    promoting,
    run_heads,
    run_starts,
    scatter,
    sort_order,
)


@promoting
def first_sample_counts(episodes: Episodes, *, capacity: int | None = None) -> Counts:
    """Tally only each episode's first sample of each pair. `capacity` is that of `jo.count`.

    Whether an episode samples a pair is settled before that outcome is drawn. So with independent
    episodes, the sample mean of these counts is unbiased for every pair that has any.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(0.5), [0, 0], 10)
    >>> int(jo.estimators.first_sample_counts(episodes).outcomes[0, 0])
    10
    """
    pair, order = _by_pair(episodes)
    first = run_starts(lookup(pair, order), lookup(episodes.episode, order))
    return _kept(episodes, order, first, capacity)


@promoting
def fixed_sample_counts(
    episodes: Episodes, num_samples: int, *, capacity: int | None = None
) -> Counts:
    """Tally each pair's first `num_samples` samples, and none of a pair that has fewer.

    The sample mean of these counts is unbiased for a pair that is sure to have enough, and always
    for one sample. Otherwise having enough can itself depend on the outcomes.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(0.5), [0, 0], 10)
    >>> int(jo.estimators.fixed_sample_counts(episodes, 4).outcomes[0, 0])
    4
    """
    size = min(checks.whole_number("num_samples", num_samples, 1), 2**31 - 1)
    pair, order = _by_pair(episodes)
    pair = lookup(pair, order)
    rank = np.arange(len(pair), dtype=np.int32) - run_heads(run_starts(pair))
    totals = scatter(np.zeros(episodes.available.size + 1, np.int32), pair, 1)
    return _kept(episodes, order, (rank < size) & (lookup(totals, pair) >= size), capacity)


def _by_pair(episodes: Episodes) -> tuple[Int[Array, " T"], Int[Array, " T"]]:
    """Return each step's pair, or S * A if it is no sample, and the stable order by it."""
    check_episodes(episodes)
    pair, none = pairs(episodes), episodes.available.size
    pair = namespace(episodes).where(episodes.mask & ~episodes.stopped, pair, none)
    return pair, sort_order([pair], [none + 1])


def _kept(
    episodes: Episodes, order: Int[Array, " T"], keep: Bool[Array, " T"], capacity: int | None
) -> Counts:
    keep = scatter(np.zeros(len(order), bool), order, keep, "set")
    return count(dataclasses.replace(episodes, stopped=episodes.stopped | ~keep), capacity=capacity)
