"""Sums over fixed groups of entries, for a batch that lies on the last axis.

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

from jaxoff.runtime import Array, cast, concrete, lookup, namespace, pytree, scatter, sort_order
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
