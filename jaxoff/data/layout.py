"""`Layout`, the sparse table that stores each (state, action) pair's outcomes, and its builders.

An *outcome* is a next state together with whether the transition terminates. A layout has *full
width* if every pair has a cell for every possible outcome.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxoff.data import checks
from jaxoff.runtime import (
    Array,
    ArrayLike,
    Reduction,
    cast,
    concrete,
    lookup,
    namespace,
    pytree,
    run_heads,
    run_starts,
    scatter,
    sort_order,
)
from jaxoff.runtime.distinct import distinct, each_block, take

MAX_CELLS = 2**30 - 1  # Indices are int32, and a sampler keeps two outcomes for each cell.
_SPILL_COST = 4  # A spilled row is summed by a scatter, which costs about this many cells.
_TABLE_RATIO = 32  # Sorting a traced outcome costs more than scanning this many table entries.


@pytree
class Layout:
    """R rows of K cells, each cell an outcome of one pair.

    Row `s * A + a` belongs to the pair (s, a). A pair with more than K outcomes goes on in rows
    after the first S * A, so memory follows the number of outcomes even if one pair has very
    many. A spare cell points at its own state and holds no mass.

    Attributes:
        next_state: The successor that each cell stands for.
        terminated: Whether the cell's transition ends the episode.
        spill: The pair, as `s * A + a`, of each row after the first S * A.
        available: The actions of each state. A state with none is terminal.
    """

    next_state: Int[Array, "R K"]
    terminated: Bool[Array, "R K"]
    spill: Int[Array, " X"]
    available: Bool[Array, "S A"]

    @property
    def num_states(self) -> int:
        return self.available.shape[-2]

    @property
    def num_actions(self) -> int:
        return self.available.shape[-1]

    @property
    def pair(self) -> Int[Array, " R"]:
        """The pair of each row, as `s * A + a`."""
        xp = namespace(self.spill)
        return xp.concatenate([xp.arange(self.available.size, dtype=np.int32), self.spill])

    @property
    def cell_pair(self) -> Int[Array, "R K"]:
        """The pair of each cell, as `s * A + a`."""
        return namespace(self.spill).broadcast_to(self.pair[:, None], self.next_state.shape)

    def per_pair(self, x: Shaped[Array, "R K"], reduction: Reduction = "add") -> Array:
        """Reduce over each pair's cells, to shape [S, A]."""
        rows = _row_sums(x) if reduction == "add" else getattr(x, reduction)(axis=1)
        size = self.available.size
        if self.spill.size:
            rows = scatter(rows[:size], self.spill, rows[size:], reduction)
        return rows.reshape(self.available.shape)

    def per_cell(self, x: Shaped[Array, "S A"]) -> Shaped[Array, "R 1"]:
        """Give each row its pair's entry, in a shape that broadcasts against the cells."""
        xp = namespace(x, self.spill)
        flat = xp.broadcast_to(x, self.available.shape).reshape(-1)
        if self.spill.size:
            flat = xp.concatenate([flat, lookup(flat, self.spill)])
        return flat[:, None]

    def to_dense(self, x: Shaped[Array, "*batch R K"]) -> Shaped[Array, "*batch S A S"]:
        """Sum over the cells of each (state, action, successor)."""
        if x.ndim > 2:
            return jax.vmap(Layout.to_dense)(self, x)
        xp = namespace(self, x)
        shape = (*self.available.shape, self.num_states)
        if math.prod(shape) > MAX_CELLS:
            raise ValueError(f"a dense array of shape {shape} has more than {MAX_CELLS:,} entries")
        index = self.cell_pair * self.num_states + self.next_state
        return scatter(xp.zeros(math.prod(shape), x.dtype), index, x).reshape(shape)


def _row_sums(x: Shaped[Array, "R K"]) -> Shaped[Array, " R"]:
    # NumPy is several times slower along a short last axis than from column to column.
    if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.shape[1] < 8:
        return sum(x[:, k] for k in range(x.shape[1]))
    return x.sum(axis=1)


@pytree
class Packing:
    """A layout for E outcomes, with each one's flat cell index, or R * K if it was left out."""

    layout: Layout
    cell: Int[Array, " E"]

    def place(self, x: ArrayLike, fill: float = 0, reduction: Reduction = "add") -> Array:
        """Combine each outcome's `x` into its cell, to shape [R, K]."""
        shape = self.layout.next_state.shape
        base = namespace(self, x).full(math.prod(shape) + 1, fill, x.dtype)
        return scatter(base, self.cell, x, reduction)[:-1].reshape(shape)


def check_cells(num_cells: int) -> None:
    """Refuse a table that is too large to index."""
    if num_cells > MAX_CELLS:
        raise ValueError(
            f"this needs {num_cells:,} cells, about {21 * num_cells / 1e9:,.0f} GB, and the limit "
            f"is {MAX_CELLS:,} cells"
        )


def pack(
    pair: Int[Array, " E"],
    next_state: Int[Array, " E"],
    terminated: Bool[Array, " E"],
    available: Bool[Array, "S A"],
    *,
    width: int | None = None,
    capacity: int | None = None,
) -> Packing:
    """Give each outcome a cell. Pair S * A marks an outcome to leave out.

    With `width`, there are S * A rows and no spilling. Otherwise the shape is fitted to concrete
    pairs, and for traced ones has room for any `capacity` outcomes (E by default).
    """
    xp, num_pairs = namespace(pair, next_state, terminated), available.size
    pair = cast(pair, np.int32)
    sizes = scatter(xp.zeros(num_pairs + 1, np.int32), pair, 1)[:-1]
    width, num_spills = (width, 0) if width else _shape(sizes, capacity, len(pair))
    num_cells = (num_pairs + num_spills) * width
    check_cells(num_cells)
    cell = _place(pair, sizes, width, num_cells)
    owners = xp.arange(num_pairs + num_spills + 1, dtype=np.int32) % num_pairs
    owners = scatter(owners, cell // width, pair, "set")
    spare = xp.repeat(owners // available.shape[1], width)
    successors = scatter(spare, cell, next_state, "set").reshape(-1, width)[:-1]
    ends = scatter(xp.zeros(len(spare), bool), cell, terminated, "set").reshape(-1, width)[:-1]
    return Packing(Layout(successors, ends, owners[num_pairs:-1], available), cell)


def _place(pair: Array, sizes: Int[Array, " P"], width: int, num_cells: int) -> Int[Array, " E"]:
    """Assign outcomes in order to their pair's own row, and then to its spill rows."""
    xp, rank = namespace(pair), _ranks(pair, sizes)
    spilled = xp.maximum(sizes - 1, 0) // width * width
    first_spilled = len(sizes) * width + spilled.cumsum(dtype=np.int32) - spilled
    start = lookup(xp.pad(first_spilled - width, (0, 1)), pair)
    cell = xp.where(rank < width, pair * width, start) + rank
    return xp.where((pair < len(sizes)) & (cell < num_cells), cell, num_cells)


def _ranks(pair: Int[Array, " E"], sizes: Int[Array, " P"]) -> Int[Array, " E"]:
    """Count the earlier outcomes of each outcome's pair."""
    xp, order = namespace(pair), sort_order([pair], [len(sizes) + 1])
    position = scatter(xp.zeros_like(pair), order, xp.arange(len(pair), dtype=np.int32), "set")
    return position - lookup(xp.pad(sizes.cumsum(dtype=np.int32), (1, 0)), pair)


def _shape(sizes: Int[Array, " P"], capacity: int | None, num_outcomes: int) -> tuple[int, int]:
    """Return the cheapest width, and the number of rows that spill at it."""
    if capacity is not None or not concrete(sizes):
        capacity = num_outcomes if capacity is None else capacity
        width = max(1, min(8, capacity // len(sizes)))
        return width, capacity // width
    size, pairs = np.unique(np.maximum(sizes, 1), return_counts=True)
    widths = np.union1d(size, 2 ** np.arange(int(size[-1]).bit_length())).astype(np.int64)
    spills = ((size[None] - 1) // widths[:, None]) @ pairs
    best = np.argmin(len(sizes) * widths + spills * (widths + _SPILL_COST))
    return int(widths[best]), int(spills[best])


def first_alike(
    pair: Int[Array, " E"],
    next_state: Int[Array, " E"],
    terminated: Bool[Array, " E"],
    available: Bool[Array, "S A"],
) -> Int[Array, " E"]:
    """For each outcome, find the first one with the same pair, successor and termination."""
    keys = [pair, next_state, terminated]
    order = sort_order(keys, [available.size + 1, available.shape[0], 2])
    heads = run_heads(run_starts(*(lookup(key, order) for key in keys)))
    return scatter(namespace(order).zeros_like(order), order, lookup(order, heads), "set")


def lay_out(
    pair: Int[Array, " E"],
    next_state: Int[Array, " E"],
    terminated: Bool[Array, " E"],
    available: Bool[Array, "S A"],
    capacity: int | None,
) -> tuple[Layout, Int[Array, " E"], Bool[Array, ""]]:
    """Give equal outcomes one cell; return the layout, each one's cell, and whether all fit.

    Pair S * A marks an outcome to leave out. A stated capacity alone decides the shapes.
    """
    traced, full = not concrete(pair, next_state, terminated), num_outcomes(available)
    if capacity is not None:
        capacity = checks.whole_number("capacity", capacity, 1)
    elif traced:
        capacity = max(len(pair), 1)
    if capacity is not None and capacity >= full:
        return _full_width(available), _keys(pair, next_state, terminated, available), np.True_
    if not traced or full <= min(_TABLE_RATIO * len(pair), MAX_CELLS):
        return _lay_out_keys(_keys(pair, next_state, terminated, available), available, capacity)
    first = first_alike(pair, next_state, terminated, available)
    pair = jnp.where(first == jnp.arange(len(pair)), pair, available.size)
    packing = pack(pair, next_state, terminated, available, capacity=capacity)
    return (
        packing.layout,
        lookup(packing.cell, first),
        _fits((pair < available.size).sum(), capacity),
    )


def lay_out_in_blocks(
    outcomes: Callable[[slice], tuple[Array, Array, Array]],
    size: int,
    available: Bool[Array, "S A"],
) -> tuple[Layout, Int[Array, " E"], Bool[Array, ""]]:
    """Do what `lay_out` does for a long concrete list, reading one block at a time."""
    keys: np.ndarray = np.empty(size, _key_type(available))

    def fill(block: slice) -> None:
        keys[block] = _keys(*outcomes(block), available)

    each_block(fill, size)
    return _lay_out_keys(keys, available, None)


def _lay_out_keys(
    keys: Int[Array, " E"], available: Bool[Array, "S A"], capacity: int | None
) -> tuple[Layout, Int[Array, " E"], Bool[Array, ""]]:
    found, index, number = _distinct_keys(keys, num_outcomes(available), capacity)
    fits, (pair, column) = _fits(number, capacity), divmod(found, 2 * len(available))
    packing = pack(pair, cast(column // 2, np.int32), column % 2 == 1, available, capacity=capacity)
    return packing.layout, (take if concrete(keys) else lookup)(packing.cell, index), fits


def _fits(number: Int[Array, ""], capacity: int | None) -> Bool[Array, ""]:
    message = f"the steps show {{value}} different outcomes, more than capacity={capacity}"
    return checks.require(capacity is None or number <= capacity, message, number)


def num_outcomes(available: Bool[Array, "S A"]) -> int:
    """Return the number of cells at full width."""
    return 2 * available.size * len(available)


def _key_type(available: Bool[Array, "S A"]) -> type:
    return np.int32 if num_outcomes(available) <= MAX_CELLS else np.int64


def _keys(pair: Array, next_state: Array, terminated: Array, available: Array) -> Int[Array, " E"]:
    """Return each outcome's cell at full width, or one past the end if it is left out."""
    keys = (cast(pair, _key_type(available)) * len(available) + next_state) * 2 + terminated
    return namespace(keys).minimum(keys, num_outcomes(available))


def _distinct_keys(keys: Int[Array, " E"], full: int, capacity: int | None) -> tuple[Array, ...]:
    """Return the distinct keys, each key's place among them, and how many are below `full`."""
    if concrete(keys):
        found, index = distinct(keys)
        return found, index, (found < full).sum()
    assert capacity is not None
    present = scatter(jnp.zeros(full + 1, bool), keys, True, "set")
    place = jnp.minimum(present.cumsum(dtype=np.int32) - 1, capacity)
    index = lookup(place, keys)
    found = scatter(jnp.full(capacity + 1, full, np.int32), index, keys, "min")
    return found.at[-1].set(full), index, present[:-1].sum()


def _full_width(available: Bool[Array, "S A"]) -> Layout:
    """Return the layout with a cell for every successor, both with and without termination."""
    shape = available.size, 2 * len(available)
    if shape[0] * shape[1] > MAX_CELLS:
        raise ValueError(
            f"full width needs {shape[0] * shape[1]:,} cells, and the limit is {MAX_CELLS:,}; "
            "state a smaller capacity"
        )
    xp = namespace(available)
    column = xp.broadcast_to(xp.arange(shape[1], dtype=np.int32), shape)
    return Layout(column // 2, column % 2 == 1, np.zeros(0, np.int32), available)


def successor_values(layout: Layout, values: Float[Array, " S"]) -> Float[Array, "R K"]:
    """Return the value that follows each cell: its successor's, or 0 if it terminates."""
    xp = namespace(layout, values)
    return xp.where(layout.terminated, 0, lookup(values, layout.next_state))
