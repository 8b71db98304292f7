"""The importance-weighted estimates of a log with features, from its own logged probabilities."""

import numpy as np
from jaxtyping import Float

from jaxoff.data.episodes import cluster_of
from jaxoff.features.analysis import LinearAnalysis
from jaxoff.features.sample import Sample
from jaxoff.intervals.corrections import bessel
from jaxoff.runtime import divide
from jaxoff.verdicts.opinion import Opinion


def weighted_opinions(analysis: LinearAnalysis) -> dict[str, tuple[Opinion, ...]]:
    """Return each policy's "per_decision" and "doubly_robust" estimates, if the log allows them."""
    if analysis.model.sample.episodes.behavior_probability is None:
        return {}
    with np.errstate(over="ignore", invalid="ignore"):  # Weights that overflow give NaN.
        found = [_opinions(analysis, i) for i in range(analysis.num_policies)]
    return dict(zip(("per_decision", "doubly_robust"), zip(*found, strict=True), strict=True))


def observed(analysis: LinearAnalysis) -> tuple[Opinion, Opinion]:
    """Return the mean logged return, and the same with cut episodes finished by the model."""
    return _opinions(analysis, analysis.num_policies - 1)


def _opinions(analysis: LinearAnalysis, index: int) -> tuple[Opinion, Opinion]:
    sample, x = analysis.model.sample, analysis.model.sample.episodes
    started, episode, horizon = x.initial_state >= 0, x.episode, sample.horizon or np.inf
    product, last = _products(sample, index) * started[episode], x.boundaries[1:] - 1
    weight = product * sample.discount**sample.step * (sample.step < horizon)
    shown = np.where(sample.step + 1 >= horizon, 1, sample.counted)
    cut = ~x.terminated[last] & (x.lengths < horizon)
    beyond = sample.discount * (cut @ weight[last]) / started.sum() + analysis.beyond[index] * (
        index < analysis.num_policies - 1
    )
    ends = product[np.minimum(last, x.boundaries[:-1] + min(horizon, x.capacity) - 1)]
    size = divide(ends.sum() ** 2, ends @ ends)

    def opinion(start: np.ndarray | float, terms: np.ndarray) -> Opinion:
        returns = start + np.bincount(episode, weight * terms, x.num_episodes)
        value = returns[started].mean()
        sums = np.bincount(cluster_of(x), started * (returns - value)) / started.sum()
        value = np.where(np.isfinite(sums @ sums), value, np.nan)
        return Opinion(value, sums * np.sqrt(bessel(np.float64(len(sums)))), beyond, size)

    return opinion(0, x.reward), opinion(
        analysis.starts[index], shown * analysis.terms.error[index]
    )


def _products(sample: Sample, index: int) -> Float[np.ndarray, " T"]:
    """Return the product of each episode's ratios so far. Acting as logged has a ratio of 1."""
    x, table = sample.episodes, sample.policies[index]
    ratio = 1 - table[x.state].sum(axis=1)
    if x.behavior_probability is not None:
        ratio = ratio + table[x.state, x.action] / x.behavior_probability

    def running(terms: np.ndarray) -> np.ndarray:
        total = terms.cumsum()
        return total - (total - terms)[np.arange(len(terms)) - sample.step]

    possible = ratio > 1e-12
    return np.exp(running(np.log(np.where(possible, ratio, 1)))) * (running(1 - possible) == 0)
