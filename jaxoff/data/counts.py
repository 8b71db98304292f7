"""What a dataset says about a model: simulated and logged data meet here."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.arrays import Array, Reduction, cast, divide, namespace, pytree, scatter
from jaxoff.data.layout import Layout


@pytree
class Tally:
    """The number of steps in each bin, and a summary of their rewards.

    An empty bin has minimum +inf and maximum -inf.
    """

    count: Int[Array, "*bins"]
    sum: Float[Array, "*bins"]
    sum_of_squares: Float[Array, "*bins"]
    minimum: Float[Array, "*bins"]
    maximum: Float[Array, "*bins"]

    @classmethod
    def of(cls, count: Int[Array, "*bins"], reward: Float[Array, "*bins"]) -> Self:
        """Tally `count` steps in each bin, all of which paid its `reward`."""
        xp = namespace(count, reward)
        total = count.astype(reward.dtype) * reward
        extremes = (xp.where(count > 0, reward, bound) for bound in (np.inf, -np.inf))
        return cls(count, total, total * reward, *extremes)

    def gathered(self, index: Int[Array, "*bins"], shape: tuple[int, ...]) -> "Tally":
        """Combine bins into new ones by flat `index`; one past the last new bin is left out."""
        xp, size = namespace(self, index), int(np.prod(shape))

        def into(x: Array, fill: float = 0, reduction: Reduction = "add") -> Array:
            base = xp.full(size + 1, fill, x.dtype)
            return scatter(base, index, x, reduction)[:-1].reshape(shape)

        extremes = into(self.minimum, np.inf, "min"), into(self.maximum, -np.inf, "max")
        return Tally(into(self.count), into(self.sum), into(self.sum_of_squares), *extremes)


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
