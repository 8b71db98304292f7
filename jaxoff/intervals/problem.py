"""What all the policies evaluated on one dataset share."""

import dataclasses
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.counts import Counts, Tally, frequencies
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP
from jaxoff.estimators.model import estimate
from jaxoff.runtime import Array, ArrayLike, cast, divide, fetched, namespace, pytree

MAX_STAGE_VALUES = 2**28  # A finite horizon keeps one value for each step and state: 2 GB.
T = TypeVar("T")


@pytree
class Problem:
    """Counts, their pooled model, and what the user knows besides.

    A *bin* is a cell, a pair's stopped steps, or a pair's censored steps, in that order.

    Attributes:
        counts: The data, with counts as floats.
        bins: The same tallies, end to end.
        within: Each pair's sum of squared distances of rewards from the mean of their bin.
        known: Each pair's steps that show whether they went on.
        continued: Those that show where to.
        model: The estimate.
        reward_range: The stated bounds on a reward, infinite where none is stated.
        return_range: The bounds on a return from any step on that follow from what is stated.
        known_reward: Whether the model's rewards were given, and so have no error.
        known_initial: The same for its start distribution.
        horizon: The number of steps that count, if limited.
    """

    counts: Counts
    bins: Tally
    within: Float[Array, "S A"]
    known: Float[Array, "S A"]
    continued: Float[Array, "S A"]
    model: MDP
    reward_range: Float[Array, " 2"]
    return_range: Float[Array, " 2"]
    known_reward: bool = jax.tree.static()
    known_initial: bool = jax.tree.static()
    horizon: int | None = jax.tree.static()

    @property
    def dtype(self) -> np.dtype:
        return self.model.probability.dtype

    @property
    def behavior(self) -> Float[Array, "S A"]:
        """The logged frequencies of each state's actions; uniform in a state without data."""
        return frequencies(self.counts)

    def per_bin(self, x: Float[Array, "S A"]) -> Float[Array, " B"]:
        """Give each bin its pair's entry."""
        layout, xp = self.counts.layout, namespace(self.counts, x)
        cells = xp.broadcast_to(layout.per_cell(x), layout.next_state.shape)
        return xp.concatenate([cells.ravel(), x.ravel(), x.ravel()])


def split(layout: Layout, x: Float[Array, " B"]) -> tuple[Array, Array, Array]:
    """Return the entries of the cells, of the stopped steps and of the censored ones."""
    stopped, censored = x[layout.next_state.size :].reshape(2, *layout.available.shape)
    return x[: layout.next_state.size].reshape(layout.next_state.shape), stopped, censored


def over_bins(layout: Layout, x: Float[Array, " B"]) -> Float[Array, "S A"]:
    """Sum over each pair's bins."""
    cells, stopped, censored = split(layout, x)
    return layout.per_pair(cells) + stopped + censored


def pose(
    counts: Counts,
    discount: ArrayLike,
    *,
    horizon: int | None = None,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    reward_range: ArrayLike = None,
    return_range: ArrayLike = None,
) -> Problem:
    """Check the settings, and estimate the model."""
    horizon = checks.limit("horizon", horizon)
    if horizon is not None and horizon * counts.num_states > MAX_STAGE_VALUES:
        raise ValueError(
            f"horizon={horizon:,} is too long: times the number of states, it may be at "
            f"most {MAX_STAGE_VALUES:,}"
        )
    model = fetched(estimate(counts, discount, reward, initial))
    dtype = model.probability.dtype
    rewards, returns = (
        read_range(name, x, dtype)
        for name, x in (("reward_range", reward_range), ("return_range", return_range))
    )
    returns = _tightened(returns, rewards, model.discount, horizon)
    counts, bins = _binned(dataclasses.replace(fetched(counts), layout=model.layout), dtype)
    continued = counts.layout.per_pair(counts.cells.count * ~counts.layout.terminated)
    within = over_bins(counts.layout, bins.spread)
    sums = within, counts.outcomes + counts.censored.count, continued
    given = reward is not None, initial is not None
    return Problem(counts, bins, *sums, model, rewards, returns, *given, horizon)


def _binned(counts: Counts, dtype: np.dtype) -> tuple[Counts, Tally]:
    """Return the counts as floats, sharing their memory with the tally of all bins."""
    xp, layout = namespace(counts), counts.layout

    def joined(*parts: Array) -> Array:
        return cast(xp.concatenate([part.ravel() for part in parts]), dtype)

    bins = jax.tree.map(joined, counts.cells, counts.stopped, counts.censored)
    cells, stopped, censored = (
        jax.tree.map(lambda x, i=i: split(layout, x)[i], bins) for i in range(3)
    )
    return Counts(layout, cells, stopped, censored, cast(counts.starts, dtype), counts.valid), bins


def read_range(name: str, ends: ArrayLike, dtype: np.dtype) -> Float[Array, " 2"]:
    """Read a stated (low, high). None allows everything."""
    if ends is None:
        return np.array([-np.inf, np.inf], dtype)
    return cast(checks.number_range(name, ends, bounded=False)[0], dtype)


def _tightened(returns: Array, rewards: Array, discount: Array, horizon: int | None) -> Array:
    """Add what bounds on rewards say about an episode of one step or more."""
    xp = namespace(returns, rewards, discount)
    steps = np.inf if horizon is None else horizon
    length = xp.where(discount < 1, divide(1 - discount**steps, 1 - discount), steps)
    outward = np.array([-1, 1], returns.dtype)
    longest = rewards * xp.where(outward * rewards > 0, length, 1)
    return (outward * xp.minimum(outward * returns, outward * longest)).astype(returns.dtype)
