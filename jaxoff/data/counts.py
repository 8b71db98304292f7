"""What a dataset says about a model: simulated and logged data meet here."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.arrays import Array, Reduction, cast, divide, lookup, namespace, pytree, scatter
from jaxoff.data.layout import Layout


@pytree
class Tally:
    """The number of steps in each bin, and a summary of their rewards.

    An empty bin has minimum +inf and maximum -inf. `spread` is the sum of the rewards' squared
    distances from their mean, which a plain sum of squares would lose under a large offset.
    """

    count: Int[Array, "*bins"]
    sum: Float[Array, "*bins"]
    spread: Float[Array, "*bins"]
    minimum: Float[Array, "*bins"]
    maximum: Float[Array, "*bins"]

    @classmethod
    def of(cls, count: Int[Array, "*bins"], reward: Float[Array, "*bins"]) -> Self:
        """Tally `count` steps in each bin, all of which paid its `reward`."""
        xp = namespace(count, reward)
        total = count.astype(reward.dtype) * reward
        extremes = (xp.where(count > 0, reward, bound) for bound in (np.inf, -np.inf))
        return cls(count, total, xp.zeros_like(total), *extremes)

    @property
    def mean(self) -> Float[Array, "*bins"]:
        """The mean of each bin's rewards, or 0 if it has none."""
        return divide(self.sum, self.count.astype(self.sum.dtype))

    @property
    def variance(self) -> Float[Array, "*bins"]:
        """Their mean squared distance from that mean."""
        return divide(self.spread, self.count.astype(self.sum.dtype))

    def pooled(
        self, reduce: Callable[[Array, Reduction], Array], back: Callable[[Array], Array]
    ) -> "Tally":
        """Combine groups of bins, and their spreads by the formula of Chan, Golub and LeVeque.

        `reduce` takes an array over the bins to one over the groups, and `back` gives each bin
        its group's entry.
        """
        count, total = reduce(self.count, "add"), reduce(self.sum, "add")
        apart = self.mean - back(divide(total, count.astype(total.dtype)))
        spread = reduce(self.spread + self.count.astype(total.dtype) * apart * apart, "add")
        return Tally(count, total, spread, reduce(self.minimum, "min"), reduce(self.maximum, "max"))

    def gathered(self, index: Int[Array, "*bins"], shape: tuple[int, ...]) -> "Tally":
        """Combine bins into new ones by flat `index`; one past the last new bin is left out."""
        xp, size = namespace(self, index), int(np.prod(shape))

        def into(x: Array, reduction: Reduction) -> Array:
            fill = {"add": 0, "min": np.inf, "max": -np.inf}[reduction]
            return scatter(xp.full(size + 1, fill, x.dtype), index, x, reduction)

        tally = self.pooled(into, lambda x: lookup(x, index))
        return jax.tree.map(lambda x: x[:-1].reshape(shape), tally)


@pytree
class Counts:
    """A dataset's steps, tallied by what they show.

    No two cells with a count share their state, action, successor and termination. A transition
    without a cell was not seen; that does not make it impossible.

    Attributes:
        layout: What each cell stands for, and which actions are available.
        cells: The steps that show their outcome.
        stopped: Each pair's steps at which the discount stopped the episode. They show a reward,
            and nothing about the outcome.
        censored: Each pair's steps that are known to have gone on, but not where to.
        starts: How many episodes were seen to start in each state.
        valid: False if traced inputs were invalid or did not fit. Estimates are then NaN.
    """

    layout: Layout
    cells: Tally
    stopped: Tally
    censored: Tally
    starts: Int[Array, " S"]
    valid: Bool[Array, ""]

    @property
    def num_states(self) -> int:
        return self.layout.num_states

    @property
    def num_actions(self) -> int:
        return self.layout.num_actions

    @property
    def outcomes(self) -> Int[Array, "S A"]:
        """Each pair's steps that show their outcome."""
        return self.layout.per_pair(self.cells.count)

    @property
    def visits(self) -> Int[Array, "S A"]:
        """Each pair's steps of every kind."""
        return self.outcomes + self.stopped.count + self.censored.count

    def to_dense(self) -> Int[Array, "S A S"]:
        """Return the transition counts. Stopped and censored steps have no successor to count."""
        return self.layout.to_dense(self.cells.count)


def check_counts(counts: Counts) -> Bool[Array, ""]:
    """Raise unless these are valid counts. Traced ones give their flag."""
    if not isinstance(counts, Counts):
        raise TypeError(f"expected Counts, got {type(counts).__name__}; jo.count tallies episodes")
    if counts.starts.ndim != 1:
        raise ValueError("these counts are a batch; take them under jax.vmap, or one by one")
    causes = "too small a capacity, an index out of range, a reward that is not finite, or overflow"
    return checks.require(counts.valid, "these counts are invalid, from " + causes)


def as_floats(counts: Counts) -> Counts:
    """Return the tallies in the rewards' float width, in which large counts cannot wrap."""
    tallies = {name: getattr(counts, name) for name in ("cells", "stopped", "censored", "starts")}
    floats = jax.tree.map(lambda x: cast(x, counts.cells.sum.dtype), tallies)
    return dataclasses.replace(counts, **floats)


def frequencies(counts: Counts) -> Float[Array, "S A"]:
    """Return the share of each state's steps that took each action, or else equal shares."""
    visits = counts.visits
    weight = visits + counts.layout.available * (visits.sum(axis=1, keepdims=True) == 0)
    return divide(weight, weight.sum(axis=1, keepdims=True))
