"""Adds counts together, so that a training loop can keep a running model."""

import functools
import operator

import jax
import numpy as np
from jaxtyping import Bool

from jaxoff.data import checks
from jaxoff.data.arrays import Array, cast, namespace, promoting
from jaxoff.data.cells import lay_out, num_outcomes
from jaxoff.data.counts import Counts, Tally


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
    return Counts(
        layout,
        cells.gathered(cell, layout.next_state.shape),
        functools.reduce(added, (part.stopped for part in counts)),
        functools.reduce(added, (part.censored for part in counts)),
        sum(part.starts for part in counts),
        valid,
    )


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
    """Check that no pair's or start's total would wrap around, or stop growing."""
    limit = np.iinfo(dtype).max if dtype.kind == "i" else 2 ** (np.finfo(dtype).nmant + 1)
    visits = sum(cast(part.visits, np.float64) for part in counts)
    starts = sum(cast(part.starts, np.float64) for part in counts)
    xp, bound = namespace(visits, starts), 0.9999 * float(limit)  # These sums are rounded.
    fits = xp.all(visits < bound) & xp.all(starts < bound)
    return checks.require(fits, f"the merged counts are too large for {dtype}")
