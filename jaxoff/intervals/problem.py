"""What all the policies that are evaluated on one dataset share: the settings and the counts."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxoff.data import checks
from jaxoff.data.counts import Counts, Tally, frequencies
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP
from jaxoff.estimators.model import estimate, read_known
from jaxoff.estimators.pooling import PairSteps
from jaxoff.estimators.transitions import Estimator, sample_mean
from jaxoff.estimators.unseen import RULES, Unseen
from jaxoff.runtime import Array, ArrayLike, cast, fetched, namespace, pytree
from jaxoff.runtime.tuning import bucket
from jaxoff.solvers.horizon import range_of_returns

MAX_STAGE_VALUES = 2**28  # A finite horizon keeps one value for each step and state: 2 GB.


@pytree
class Settings:
    """How a value is defined and estimated, and what is known besides the data.

    Attributes:
        discount: From 0 to 1.
        reward: The mean rewards, if they are known.
        initial: The start distribution, if it is known.
        reward_range: The stated bounds on a reward, infinite where none is stated.
        return_range: The same for the return from any step on.
        horizon: The number of steps that count, if limited.
        estimator: The transition estimator.
        unseen: The rule for pairs without data.
        steps: Only in `Problem.shareable`: the true horizon, where `horizon` has been rounded up.
    """

    discount: ArrayLike
    reward: ArrayLike = None
    initial: ArrayLike = None
    reward_range: ArrayLike = None
    return_range: ArrayLike = None
    horizon: int | None = jax.tree.static(default=None)
    estimator: Estimator = jax.tree.static(default=sample_mean)
    unseen: Unseen = jax.tree.static(default="pooled")
    steps: ArrayLike = None

    def model(self, counts: Counts) -> MDP:
        """Estimate a model with these settings."""
        known = self.discount, self.reward, self.initial
        return estimate(counts, *known, unseen=self.unseen, estimator=self.estimator)


class Target(NamedTuple):
    """A policy to evaluate.

    Attributes:
        probabilities: Its rows, which are ignored in `logged` states.
        logged: The states in which it acts as the log does, and so is itself an estimate.
    """

    probabilities: Float[Array, "S A"]
    logged: Bool[Array, " S"]

    @classmethod
    def following_log(cls, probabilities: Float[Array, "S A"]) -> "Target":
        """Return the policy that acts as the log does wherever it is given no action."""
        return cls(probabilities, ~probabilities.any(axis=1))

    def policy(self, counts: Counts) -> Float[Array, "S A"]:
        """Return its probabilities, with the logged frequencies filled in."""
        xp = namespace(self, counts)
        return xp.where(self.logged[:, None], frequencies(counts), self.probabilities)

    def own_share(self, counts: Counts) -> Float[Array, "S A"]:
        """Return the share of each pair's uses that the policy chooses, and not the logger."""
        return namespace(self).where(self.logged[:, None], 0, 1 + 0 * self.probabilities)


@pytree
class Problem:
    """Counts with checked settings.

    A *bin* is a cell, a pair's stopped steps, or a pair's censored steps, in that order.

    Attributes:
        counts: The data, with counts as floats.
        bins: The same tallies, end to end.
        steps: Each pair's steps, by kind.
        settings: The settings, as arrays. `return_range` includes what `reward_range` implies.
    """

    counts: Counts
    bins: Tally
    steps: PairSteps
    settings: Settings

    @property
    def dtype(self) -> np.dtype:
        return self.bins.sum.dtype

    @property
    def layout(self) -> Layout:
        return self.counts.layout

    def shareable(self) -> "Problem":
        """Return it with its horizon as data, so that similar horizons share compiled code."""
        horizon = self.settings.horizon
        if horizon is None or (room := bucket(horizon, 64, 2**16)) * self.layout.num_states > 2**22:
            return self
        settings = dataclasses.replace(self.settings, horizon=room, steps=np.int32(horizon))
        return dataclasses.replace(self, settings=settings)

    def per_bin(self, x: Float[Array, "S A"]) -> Float[Array, " B"]:
        """Give each bin its pair's entry."""
        layout, xp = self.layout, namespace(self.layout, x)
        return joined(xp.broadcast_to(layout.per_cell(x), layout.next_state.shape), x, x)

    def per_pair(self, x: Float[Array, " B"]) -> Float[Array, "S A"]:
        """Sum over each pair's bins."""
        cells, stopped, censored = _split(self.layout, x)
        return self.layout.per_pair(cells) + stopped + censored


def joined(cells: Array, stopped: Array, censored: Array) -> Shaped[Array, " B"]:
    """Put the entries of the three kinds of bins end to end."""
    parts = cells, stopped, censored
    return namespace(parts).concatenate([part.ravel() for part in parts])


def _split(layout: Layout, x: Float[Array, " B"]) -> tuple[Array, Array, Array]:
    stopped, censored = x[layout.next_state.size :].reshape(2, *layout.available.shape)
    return x[: layout.next_state.size].reshape(layout.next_state.shape), stopped, censored


def pose(counts: Counts, settings: Settings) -> Problem:
    """Check the settings, and arrange the counts by bin."""
    counts, dtype = fetched(counts), counts.cells.sum.dtype
    bins = jax.tree.map(
        lambda *parts: cast(joined(*parts), dtype), counts.cells, counts.stopped, counts.censored
    )
    # The three tallies become views of the bins, which spares a copy of a large log's counts.
    cells, stopped, censored = (
        jax.tree.map(lambda x, i=i: _split(counts.layout, x)[i], bins) for i in range(3)
    )
    floats = Counts(
        counts.layout, cells, stopped, censored, cast(counts.starts, dtype), counts.valid
    )
    return Problem(floats, bins, PairSteps.of(floats), _checked(settings, counts))


def _checked(settings: Settings, counts: Counts) -> Settings:
    dtype, horizon = counts.cells.sum.dtype, checks.limit("horizon", settings.horizon)
    if horizon is not None and horizon * counts.num_states > MAX_STAGE_VALUES:
        raise ValueError(
            f"horizon={horizon:,} is too long: times the number of states, it may be at "
            f"most {MAX_STAGE_VALUES:,}"
        )
    checks.one_of("unseen", settings.unseen, *RULES)
    reward = settings.reward
    if reward is not None:
        reward = checks.numeric("reward", reward, counts.layout.available.shape)
    known = read_known(counts, settings.discount, reward, settings.initial)
    discount, reward, initial = jax.tree.map(lambda x: cast(x, dtype), known)
    rewards, returns = stated_returns(
        dataclasses.replace(settings, discount=discount, horizon=horizon), dtype
    )
    xp = namespace(returns, counts, initial)
    # An episode that starts in a terminal state earns 0, whatever a step would pay.
    starts = counts.starts if initial is None else initial
    stepless = ((starts > 0) & ~counts.layout.available.any(axis=1)).any()
    returns = xp.where(stepless, hull(returns, np.zeros(2, dtype)), returns)
    return dataclasses.replace(
        settings,
        discount=discount,
        reward=reward,
        initial=initial,
        reward_range=rewards,
        return_range=returns,
        horizon=horizon,
    )


def stated_returns(
    settings: Settings, dtype: np.dtype
) -> tuple[Float[Array, " 2"], Float[Array, " 2"]]:
    """Return the stated range of rewards, and that of returns as far as either range limits it."""
    rewards = read_range("reward_range", settings.reward_range, dtype)
    returns = read_range("return_range", settings.return_range, dtype)
    implied = range_of_returns(
        rewards, cast(settings.discount, dtype), settings.horizon, round_outwards=False
    )
    xp = namespace(returns, implied)
    return rewards, xp.stack(
        [xp.maximum(returns[0], implied[0]), xp.minimum(returns[1], implied[1])]
    )


def read_range(name: str, ends: ArrayLike, dtype: np.dtype) -> Float[Array, " 2"]:
    """Read a stated (low, high). None allows everything."""
    if ends is None:
        return np.array([-np.inf, np.inf], dtype)
    return cast(checks.number_range(name, ends, bounded=False)[0], dtype)


def hull(first: Float[Array, "2 ..."], second: Float[Array, "2 ..."]) -> Float[Array, "2 ..."]:
    """Return the narrowest range that holds both."""
    xp = namespace(first, second)
    return xp.stack([xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1])])
