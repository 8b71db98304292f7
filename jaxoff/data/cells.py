"""The cells of a layout: which one each outcome gets, and what follows it."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.arrays import Array, cast, concrete, lookup, namespace, scatter
from jaxoff.data.distinct import blocks, distinct, take
from jaxoff.data.layout import MAX_CELLS, Layout, first_alike, pack

_TABLE_RATIO = 32  # Sorting a traced outcome costs more than scanning this many table entries.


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
    """Do the same for a long concrete list, of which `outcomes` gives one block at a time."""
    keys: np.ndarray = np.empty(size, _key_type(available))
    for block in blocks(size):
        keys[block] = _keys(*outcomes(block), available)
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
    """Return each outcome's cell at full width. Those left out share the one past the end."""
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
