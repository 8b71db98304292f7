"""What each step, start and cluster adds to a linear model's estimates."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.features.model import Model
from jaxoff.features.sample import Sample, in_blocks
from jaxoff.intervals import corrections


class Terms(NamedTuple):
    """What each step adds to the estimates of M policies. A step that is not used has no weight.

    Attributes:
        weight: Its weight.
        onward: The part of that weight which its successor inherits.
        error: Its r + discount * v(s') - q(s, a), with the values of its own place in the episode.
        fitted: Its q(s, a), likewise.
        influence: Its part of the estimate's error.
    """

    weight: Float[np.ndarray, "M T"]
    onward: Float[np.ndarray, "M T"]
    error: Float[np.ndarray, "M T"]
    fitted: Float[np.ndarray, "M T"]
    influence: Float[np.ndarray, "M T"]


def cluster_sums(
    episodes: Episodes, terms: Terms, starts: Float[np.ndarray, "M N"]
) -> Float[np.ndarray, "M G"]:
    """Add up the influences of each cluster's steps and starts."""
    started, episode = episodes.initial_state >= 0, episodes.episode
    totals = started * (starts - starts[:, started].mean(axis=1, keepdims=True)) / started.sum()
    totals += [np.bincount(episode, x, episodes.num_episodes) for x in terms.influence]
    cluster = cluster_of(episodes)
    sums = np.stack([np.bincount(cluster, x) for x in totals])
    scale = np.sqrt(corrections.bessel(np.float64(sums.shape[1])))
    return scale * (sums - sums.mean(axis=1, keepdims=True))


def step_terms(model: Model) -> Terms:
    """Take every step through the fitted model. Leverage scales up its influence."""
    sample, x, discount = model.sample, model.sample.episodes, np.float64(model.sample.discount)
    posterior = model.posterior
    stage = np.minimum(sample.step, (sample.horizon or 1) - 1)

    def of(steps: np.ndarray) -> np.ndarray:
        _, taken, following = sample.block(model.basis, steps)
        counted, share, found = sample.counted[steps, None], np.zeros(len(steps)), []
        for a in np.unique(x.action[steps]):
            rows = taken.basis[own := x.action[steps] == a]
            share[own] = np.einsum("tk,tk->t", rows @ posterior[a, :, a], rows)
        scale = corrections.leverage(np.clip(counted[:, 0] * share, 0, 1 - 1e-4))
        for solution, after in zip(model.solutions, following, strict=True):
            weights, at = (
                counted * taken.at(solution.weights),
                (np.arange(len(steps)), stage[steps]),
            )
            errors = solution.errors(taken, after, x.reward[steps], discount)
            onward = discount * weights[:, : -1 if sample.horizon else None].sum(axis=1)
            fitted = taken.at(solution.values)[at]
            found.append(
                [
                    weights.sum(axis=1),
                    onward,
                    errors[at],
                    fitted,
                    scale * (weights * errors).sum(axis=1),
                ]
            )
        return np.array(found)

    return Terms(*np.concatenate(list(in_blocks(of, np.arange(x.capacity))), axis=2).swapaxes(0, 1))


def values_at(
    model: Model, states: np.ndarray, only: Bool[np.ndarray, "S A"] | None = None
) -> Float[np.ndarray, "B M"]:
    """Return each policy's value of some states, or the part of it that `only` some pairs give."""

    def of(states: np.ndarray) -> np.ndarray:
        pairs = model.sample.chosen(states, model.basis)
        if only is not None:
            pairs = [x._replace(actions=x.actions * only[states]) for x in pairs]
        return np.hstack([x.at(y.values[:1]) for x, y in zip(pairs, model.solutions, strict=True)])

    return np.concatenate(list(in_blocks(of, states)))


def arrivals_of(sample: Sample, terms: Terms) -> Float[np.ndarray, "M S"]:
    """Return each policy's expected discounted visits to each state, by the steps' weights."""
    x = sample.episodes
    on = ~x.terminated & (x.next_state >= 0)
    first = np.bincount(sample.starts, minlength=x.num_states) / len(sample.starts)
    later = [np.bincount(x.next_state[on], y[on], x.num_states) for y in terms.onward]
    return first + np.maximum(later, 0)
