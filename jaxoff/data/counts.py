"""`Counts`, the sufficient statistics of a dataset, whether it was simulated or logged."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Real

from jaxoff.data import checks
from jaxoff.data.layout import Layout, lay_out, num_outcomes
from jaxoff.runtime import (
    Array,
    Reduction,
    cast,
    divide,
    lookup,
    namespace,
    promoting,
    pytree,
    scatter,
)


@pytree
class Tally:
    """The number of steps in each bin, and a summary of their rewards.

    A bin is any group of steps, such as those of one pair. An empty bin has minimum +inf and
    maximum -inf. `spread` is the sum of the rewards' squared distances from their mean; a plain sum
    of squares would lose precision if the rewards had a large offset. Weighted counts are floats.
    """

    count: Real[Array, "*bins"]
    sum: Float[Array, "*bins"]
    spread: Float[Array, "*bins"]
    minimum: Float[Array, "*bins"]
    maximum: Float[Array, "*bins"]

    @classmethod
    def of(cls, count: Real[Array, "*bins"], reward: Float[Array, "*#bins"]) -> Self:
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
        """The variance of each bin's rewards, without Bessel's correction."""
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
        """Merge each bin into the new bin at its flat `index`. An index past the end drops it."""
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
        cells: The steps whose outcome (next state and termination) was observed.
        stopped: Each pair's steps at which the discount stopped the episode. Their reward was
            observed, but not their next state or termination.
        censored: Each pair's steps that did not end the episode, but whose next state is unknown.
        starts: How many episodes were seen to start in each state.
        valid: False if traced inputs were invalid or did not fit. Estimates are then NaN.
    """

    layout: Layout
    cells: Tally
    stopped: Tally
    censored: Tally
    starts: Real[Array, " S"]
    valid: Bool[Array, ""]

    @property
    def num_states(self) -> int:
        return self.layout.num_states

    @property
    def num_actions(self) -> int:
        return self.layout.num_actions

    @property
    def outcomes(self) -> Real[Array, "S A"]:
        """The number of each pair's steps whose outcome was observed."""
        return self.layout.per_pair(self.cells.count)

    @property
    def visits(self) -> Real[Array, "S A"]:
        """The number of each pair's steps, including stopped and censored ones."""
        return self.outcomes + self.stopped.count + self.censored.count

    def to_dense(self) -> Real[Array, "*batch S A S"]:
        """Return the transition counts. Stopped and censored steps have no successor to count."""
        return self.layout.to_dense(self.cells.count)


def check_counts(counts: Counts) -> Bool[Array, ""]:
    """Raise unless these are valid counts. If they are traced, return their `valid` flag."""
    if not isinstance(counts, Counts):
        raise TypeError(f"expected Counts, got {type(counts).__name__}; jo.count tallies episodes")
    if counts.starts.ndim != 1:
        raise ValueError("these counts are a batch; take them under jax.vmap, or one by one")
    causes = "too small a capacity, an index out of range, a reward that is not finite, or overflow"
    return checks.require(counts.valid, "these counts are invalid, from " + causes)


def as_floats(counts: Counts) -> Counts:
    """Convert the counts to the rewards' float dtype, so that large ones cannot overflow."""
    tallies = {name: getattr(counts, name) for name in ("cells", "stopped", "censored", "starts")}
    floats = jax.tree.map(lambda x: cast(x, counts.cells.sum.dtype), tallies)
    return dataclasses.replace(counts, **floats)


def frequencies(counts: Counts) -> Float[Array, "S A"]:
    """Return how often each action was taken in each state; uniform in a state without data."""
    visits = counts.visits
    weight = visits + counts.layout.available * (visits.sum(axis=1, keepdims=True) == 0)
    return divide(weight, weight.sum(axis=1, keepdims=True))


@promoting
def merge(*counts: Counts, capacity: int | None = None) -> Counts:
    """Return the counts of all these datasets together. Their indices must mean the same.

    Numbers of steps and extreme rewards are exact. Concrete counts are added in 64 bits. Traced
    ones keep their width, and are flagged invalid if they outgrow it or the capacity.

    Args:
        counts: Counts over the same states and actions, in any layouts.
        capacity: Room for this many different outcomes. It fixes the shapes, as the carry of a
            `scan` requires. Without it, counts of full width keep their shapes too.

    >>> mdp = jo.envs.figure_one(0.5)
    >>> parts = [jo.sample_counts(jax.random.key(n), mdp, [0, 0], n) for n in (10, 20)]
    >>> int(jo.merge(*parts).starts.sum())
    30
    """
    return merge_cells(counts, capacity)[0]


def merge_cells(
    counts: tuple[Counts, ...], capacity: int | None
) -> tuple[Counts, Int[Array, " C"]]:
    """Also return the flat cell that each of the parts' cells went to, or R * K if it was empty."""
    _check(counts)
    xp = namespace(counts)
    if xp is np:
        counts = jax.tree.map(_widened, counts)
    available = functools.reduce(operator.or_, (part.layout.available for part in counts))

    def joined(*parts: Array) -> Array:
        return xp.concatenate([part.ravel() for part in parts])

    cells = jax.tree.map(joined, *(part.cells for part in counts))
    outcomes = [(x.cell_pair, x.next_state, x.terminated) for x in (c.layout for c in counts)]
    pair, next_state, terminated = map(joined, *outcomes)
    pair = xp.where(cells.count > 0, pair, available.size)
    layout, cell, fits = lay_out(pair, next_state, terminated, available, capacity)

    valid = fits & _within_width(counts, cells.count.dtype)
    for part in counts:
        valid &= checks.require(part.valid, "these counts are invalid, and cannot be merged")
    merged = Counts(
        layout,
        cells.gathered(cell, layout.next_state.shape),
        functools.reduce(added, (part.stopped for part in counts)),
        functools.reduce(added, (part.censored for part in counts)),
        sum(part.starts for part in counts),
        valid,
    )
    return merged, cell


@promoting
def empty_counts(num_states: int, num_actions: int, *, capacity: int | None = None) -> Counts:
    """Return the counts of no data, to start a `scan` that merges with the same capacity.

    Without a capacity they have full width: 2 * S * A * S cells.

    >>> jo.logs.empty_counts(3, 2).cells.count.shape
    (6, 6)
    """
    num_states = checks.whole_number("num_states", num_states, 1)
    available = np.ones((num_states, checks.whole_number("num_actions", num_actions, 1)), bool)
    capacity = num_outcomes(available) if capacity is None else capacity
    none = np.zeros(0, np.int32)
    layout, _, valid = lay_out(none, none, none > 0, available, capacity)
    cells, pairs = (
        Tally.of(np.zeros(shape, np.int64), np.zeros(shape))
        for shape in (layout.next_state.shape, available.shape)
    )
    return Counts(layout, cells, pairs, pairs, np.zeros(num_states, np.int64), valid)


def _check(counts: tuple[Counts, ...]) -> None:
    if not counts or not all(isinstance(part, Counts) for part in counts):
        kinds = ", ".join(type(part).__name__ for part in counts) or "nothing"
        raise TypeError(f"expected one Counts for each argument, got {kinds}")
    if any(part.starts.ndim != 1 for part in counts):
        raise ValueError("these counts are a batch; merge them under vmap, or one by one")
    shapes = sorted({part.layout.available.shape for part in counts})
    if len(shapes) > 1:
        raise ValueError(f"the counts differ in their numbers of states and actions: {shapes}")


def _widened(x: Array) -> np.ndarray:
    x = np.asarray(x)
    return x.astype({"i": np.int64, "f": np.float64}.get(x.dtype.kind, x.dtype), copy=False)


def added(a: Tally, b: Tally) -> Tally:
    """Add two tallies of the same bins."""
    xp = namespace(a, b)
    both = jax.tree.map(lambda *x: xp.stack(x), a, b)
    combine = {"add": xp.add, "min": xp.minimum, "max": xp.maximum}
    return both.pooled(lambda x, reduction: combine[reduction](*x), lambda x: x[None])


def _within_width(counts: tuple[Counts, ...], dtype: np.dtype) -> Bool[Array, ""]:
    """Check that the merged totals neither overflow an integer nor exceed a float's precision."""
    limit = np.iinfo(dtype).max if dtype.kind == "i" else 2 ** (np.finfo(dtype).nmant + 1)
    visits = sum(cast(part.visits, np.float64) for part in counts)
    starts = sum(cast(part.starts, np.float64) for part in counts)
    xp, bound = namespace(visits, starts), 0.9999 * float(limit)  # These sums are rounded.
    fits = xp.all(visits < bound) & xp.all(starts < bound)
    return checks.require(fits, f"the merged counts are too large for {dtype}")
