"""Arranges a log so that weighted sums over its steps are quick, for a batch on the last axis.

Each look-up then moves a whole vector. XLA fuses a short unrolled sum with its look-ups, which
on a CPU is several times cheaper than a scatter, so concrete entries are summed in rows first.
"""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.intervals.clusters import Steps
from jaxoff.intervals.problem import Problem
from jaxoff.runtime import (
    Array,
    cast,
    concrete,
    lookup,
    namespace,
    possible,
    pytree,
    scatter,
    sort_order,
)
from jaxoff.runtime.distinct import distinct
from jaxoff.runtime.tuning import bucket

_WIDTHS, _SCATTER_COST = (1, 2, 4, 8), 3
_FEW = 1024  # Up to this size, waste costs nothing beside a compilation.


@pytree
class Sums:
    """Entries in R rows of K, each row within one of `size` groups.

    Attributes:
        group: The group of each row.
        columns: What is known of each entry.
    """

    group: Int[Array, " R"]
    columns: tuple[Array, ...]
    size: int = jax.tree.static()

    @classmethod
    def of(
        cls, group: Int[Array, " E"], size: int, kept: Bool[Array, " E"], *columns: Array
    ) -> Self:
        """Arrange the `kept` entries. Spare places hold 0 in every column."""
        owners, entry = _rows(group, size, kept)
        xp = namespace(kept, columns)
        placed = (lookup(xp.pad(xp.where(kept, x, 0), (0, 1)), entry) for x in columns)
        return cls(cast(owners, np.int32), tuple(placed), size)

    def total(self, term: Callable[..., Array], *more: Array) -> Float[Array, "G B"]:
        """Sum `term` of the columns, and of `more` arrays of shape [K, R, ...], in each group."""
        rows = functools.reduce(jnp.add, map(term, *self.columns, *more))
        return scatter(jnp.zeros((self.size, rows.shape[1]), rows.dtype), self.group, rows)


def stored(table: Float[Array, "N B"]) -> Float[Array, "N B"]:
    """Have a table computed once, where XLA would compute an entry again at each look-up.

    It fuses through `optimization_barrier` on a CPU, but not through a scatter.
    """
    return scatter(table, np.zeros(2, np.int32), 0)


def roomy(size: int) -> int:
    """Round a size up, so that similar logs share their compiled code."""
    return bucket(size, 64, _FEW)


def _rows(group: Array, size: int, kept: Array) -> tuple[Int[Array, " R"], Int[Array, "K R"]]:
    """Return each row's group and entries, with E for none."""
    if not concrete(group, kept):
        return jnp.where(kept, group, 0), np.arange(len(group))[None]
    chosen = np.flatnonzero(kept)
    group = np.asarray(group)[chosen]
    chosen, sizes = chosen[sort_order([group], [size])], np.bincount(group, minlength=size)
    width = min(_WIDTHS, key=lambda k: ((sizes + k - 1) // k).sum() * (k + _SCATTER_COST))
    rows = (sizes + width - 1) // width
    spare, length = rows * width - sizes, roomy(int(rows.sum()))
    entry = np.full(length * width, len(kept))
    entry[np.arange(len(chosen)) + np.repeat(spare.cumsum() - spare, sizes)] = chosen
    owners = np.pad(np.repeat(np.arange(size), rows), (0, length - rows.sum()))
    return owners, np.ascontiguousarray(entry.reshape(length, width).T)


@pytree
class Support:
    """The maps from the weights of clusters to the sums that a model is made of.

    Only the P pairs that are logged or used are listed. A *link* joins two states. The first
    column of a sum over steps is the cluster, counted from 1 so that spare places get no weight.

    Attributes:
        pairs: The listed pairs, as `s * A + a`.
        listed: False for the spare ones among them.
        states: The state of each.
        steps: The steps that continue, end, are censored and are stopped, in P groups for each.
        rewards: The rewards of each pair, unless they are known.
        starts: The starts in each state, unless they are known.
        links: The links from each state, by their successors.
        flows: The steps along the link in each place of `links`, with their pairs.
        arrivals: The steps into each state, with their pairs, if any policy needs them.
    """

    pairs: Int[Array, " P"]
    listed: Bool[Array, " P"]
    states: Int[Array, " P"]
    steps: Sums
    rewards: Sums | None
    starts: Sums | None
    links: Sums
    flows: Sums
    arrivals: Sums | None


def support(problem: Problem, steps: Steps, used: Bool[Array, "S A"], jumps: Array) -> Support:
    """Arrange a log for policies with these `used` pairs; `jumps` if they need its whole row."""
    layout, xp = problem.layout, namespace(problem, steps, used)
    pairs, listed, number = _listed(used | (problem.steps.visits > 0))
    size, real = layout.num_states, steps.cluster < len(steps.owner)
    cluster, pair = cast(steps.cluster + 1, np.int32), lookup(number, steps.pair * real)
    kind, successor = (lookup(x, steps.bin * real) for x in outcomes(problem))
    group, continues = cast(kind, np.int64) * len(pairs) + pair, real & (kind == 0)
    links, place = _links(problem)
    place = lookup(place, xp.where(continues, steps.bin, 0))
    rewards = starts = arrivals = None
    if problem.settings.reward is None:
        rewards = Sums.of(pair, len(pairs), real & (steps.reward != 0), cluster, steps.reward)
    if problem.settings.initial is None:
        starts = Sums.of(steps.first, size, steps.first >= 0, cast(steps.owner + 1, np.int32))
    if not concrete(jumps) or jumps:
        arrivals = Sums.of(successor, size, continues, cluster, pair)
    return Support(
        pairs,
        listed,
        pairs // layout.num_actions,
        Sums.of(group, 4 * len(pairs), real, cluster),
        rewards,
        starts,
        links,
        Sums.of(place, links.columns[0].size, continues, cluster, pair),
        arrivals,
    )


def outcomes(problem: Problem) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """Return each bin's kind, numbered as in `Support.steps`, and its successor if it has one."""
    layout, xp = problem.layout, namespace(problem)
    unshown = np.repeat(np.array([3, 2], np.int8), layout.available.size)
    kind = xp.concatenate([layout.terminated.ravel().astype(np.int8), unshown])
    return kind, xp.pad(layout.next_state.ravel(), (0, len(unshown)))


def _listed(wanted: Bool[Array, "S A"]) -> tuple[Int[Array, " P"], Array, Int[Array, " S*A"]]:
    """Return the wanted pairs and some spare ones, which are which, and each pair's number."""
    pairs = cast(possible(wanted), np.int32)
    number = scatter(np.zeros(wanted.size, np.int32), pairs, np.arange(len(pairs)), "set")
    size = roomy(len(pairs)) if concrete(wanted) else len(pairs)
    return np.pad(pairs, (0, size - len(pairs))), np.arange(size) < len(pairs), number


def _links(problem: Problem) -> tuple[Sums, Int[Array, " R*K"]]:
    """Return the links and each cell's place among them. Concrete cells share their links."""
    layout, xp = problem.layout, namespace(problem)
    size, cells = layout.num_states, possible((problem.counts.cells.count > 0) & ~layout.terminated)
    state = lookup(layout.pair, cells // layout.next_state.shape[1]) // layout.num_actions
    successor, link = lookup(layout.next_state.ravel(), cells), np.arange(len(cells))
    if xp is np:
        keys, link = distinct(state.astype(np.int64) * size + successor)
        state, successor = np.divmod(keys, size)
    number = np.arange(1, len(state) + 1)
    links = Sums.of(state, size, number > 0, cast(successor, np.int32), number)
    successors, numbers = links.columns
    places = scatter(np.zeros(len(state) + 1, int), numbers.ravel(), np.arange(numbers.size), "set")
    place = scatter(np.zeros(layout.next_state.size, int), cells, lookup(places, link + 1), "set")
    return Sums(links.group, (successors,), size), place
