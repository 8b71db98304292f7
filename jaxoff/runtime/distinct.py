"""Finds and numbers the distinct values of long NumPy arrays, avoiding a sort where possible."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Int, Integer, Shaped

from jaxoff.runtime.arrays import run_starts, stable_order
from jaxoff.runtime.pool import in_parallel, num_cores

BLOCK = 2**16  # Temporaries of this many entries stay in the cache.
_PER_CORE = 8  # Fewer blocks do not repay a thread.


def blocks(size: int) -> list[slice]:
    """Cut a range into pieces of cache size."""
    return [slice(start, start + BLOCK) for start in range(0, size, BLOCK)]


def each_block(run: Callable[[slice], Any], size: int) -> None:
    """Call `run` on each of `blocks(size)`, on every core if they are many."""
    pieces = blocks(size)
    cores = min(num_cores(), len(pieces) // _PER_CORE)

    def run_all(share: list[slice]) -> None:
        for block in share:
            run(block)

    if cores < 2:
        return run_all(pieces)
    each = -(-len(pieces) // cores)
    in_parallel(run_all, [pieces[i : i + each] for i in range(0, len(pieces), each)])
    return None


def take(table: Shaped[np.ndarray, " L"], index: Int[np.ndarray, " T"]) -> Shaped[np.ndarray, " T"]:
    """Return `table[index]`, without the 64-bit copy of the whole index that NumPy would make."""
    result = np.empty(len(index), table.dtype)
    each_block(lambda x: table.take(index[x], out=result[x], mode="wrap"), len(index))
    return result


def distinct(values: Shaped[np.ndarray, " T"]) -> tuple[np.ndarray, Int[np.ndarray, " T"]]:
    """Return the sorted distinct values, and each value's position among them."""
    if values.dtype.kind not in "iu" or not len(values):
        found, codes = np.unique(values, return_inverse=True)
        return found, codes.astype(np.int32)
    low = values.min()
    span = int(values.max()) - int(low) + 1
    if span <= min(4 * len(values) + BLOCK, 2**31 - 1):
        found, codes = _by_table(values, low, span)
        return found.astype(values.dtype) + low, codes
    starts = run_starts(values)
    if np.count_nonzero(starts) < len(values) // 2:
        heads = np.flatnonzero(starts)
        found, codes = distinct(values[heads])
        return found, np.repeat(codes, np.diff(heads, append=len(values)))
    sample = np.sort(values[:: len(values) // BLOCK + 1])
    few = np.count_nonzero(run_starts(sample)) < 0.9 * len(sample)
    return _by_hashing(values) if few else _by_sorting(values)


def _by_table(
    values: Integer[np.ndarray, " T"], low: Any, span: int
) -> tuple[np.ndarray, np.ndarray]:
    def offsets(block: slice) -> np.ndarray:
        return np.subtract(values[block], low, dtype=np.intp, casting="unsafe")

    def mark(block: slice) -> None:
        present[offsets(block)] = True

    present = np.zeros(span, bool)
    mark(slice(BLOCK))
    if not present.all():  # A few labels mostly all show early on.
        each_block(mark, len(values))
    found = np.flatnonzero(present)
    if len(found) == span and low == 0:
        return found, values.astype(np.int32, copy=False)
    position, codes = np.zeros(span, np.int32), np.empty(len(values), np.int32)
    position[found] = np.arange(len(found))
    each_block(lambda x: position.take(offsets(x), out=codes[x], mode="wrap"), len(values))
    return found, codes


def _by_hashing(values: Integer[np.ndarray, " T"]) -> tuple[np.ndarray, np.ndarray]:
    """Look values up in a Fibonacci hash table, and use binary search only after a collision."""
    found = np.sort(values)
    found = found[run_starts(found)]
    bits = min(len(found).bit_length() + 4, 24)

    def slot(x: np.ndarray) -> np.ndarray:
        return (x.astype(np.uint64) * 0x9E3779B97F4A7C15 >> (64 - bits)).view(np.int64)

    table, codes = np.zeros(2**bits, np.int32), np.empty(len(values), np.int32)
    table[slot(found)] = np.arange(len(found))

    def look_up(block: slice) -> None:
        x = values[block]
        guess = table[slot(x)]
        missed = np.flatnonzero(found[guess] != x)
        guess[missed] = found.searchsorted(x[missed])
        codes[block] = guess

    each_block(look_up, len(values))
    return found, codes


def _by_sorting(values: Integer[np.ndarray, " T"]) -> tuple[np.ndarray, np.ndarray]:
    order = stable_order(values)
    ordered = values[order]
    starts = run_starts(ordered)
    codes = np.empty(len(values), np.int32)
    codes[order] = starts.cumsum(dtype=np.int32) - 1
    return ordered[starts], codes
