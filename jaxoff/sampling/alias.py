"""Builds the alias method's tables for many distributions at once."""

import itertools

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxoff.runtime import (
    Array,
    Reduction,
    concrete,
    divide,
    in_parallel,
    lookup,
    namespace,
    run_heads,
    run_starts,
    scatter,
)
from jaxoff.runtime.distinct import BLOCK


def alias_tables(
    law: Int[Array, " E"], weight: Float[Array, " E"]
) -> tuple[Float[Array, " E"], Int[Array, " E"]]:
    """Return the alias method's thresholds and aliases for several distributions at once.

    `law` is sorted, and gives the distribution that each entry belongs to. To draw, pick one of a
    distribution's entries uniformly; keep it with the probability of its threshold, and take its
    alias otherwise. An entry of weight 0 is never kept and is nobody's alias.
    """
    if not concrete(law, weight) or len(law) <= BLOCK:
        return _tables(law, weight)

    # Whole distributions are taken a few at a time, which keeps them in the cache of each core.
    def piece(ends: tuple[int, int]) -> tuple[Array, Array]:
        threshold, alias = _tables(law[slice(*ends)], weight[slice(*ends)])
        return threshold, alias + np.int32(ends[0])

    cuts = [*np.unique(np.searchsorted(law, law[::BLOCK])), len(law)]
    thresholds, aliases = zip(*in_parallel(piece, itertools.pairwise(cuts)), strict=True)
    return np.concatenate(thresholds), np.concatenate(aliases)


def _tables(
    law: Int[Array, " E"], weight: Float[Array, " E"]
) -> tuple[Float[Array, " E"], Int[Array, " E"]]:
    """Pair off entries in one pass of array operations.

    Entries below their distribution's average are *light*, and the others *heavy*. Running sums of
    the lights' deficits and of the heavies' excesses tell which heavy entry fills up which light
    one (Hübschle-Schneider and Sanders, 2019). The sums are in integers, so they are exact.
    """
    xp, size = namespace(law, weight), len(law)
    whole = np.dtype(np.int64) if xp is np else jax.dtypes.canonicalize_dtype(int)
    head = run_heads(run_starts(law))

    def per_law(x: Array, reduction: Reduction = "add") -> Array:
        return lookup(scatter(xp.zeros(size, x.dtype), head, x, reduction), head)

    def running(x: Array) -> Array:
        total = xp.cumsum(x, dtype=whole)  # May wrap around; differences are exact all the same.
        return total - lookup(total - x, head)

    width = per_law(xp.ones(size, whole))
    share = divide(weight, per_law(weight)) * width
    unit = (2**30 if whole == np.int32 else 2**62) // width
    # The float sum's error would all land on one entry; an exact sum takes it out.
    share = divide(share, per_law(xp.round(share * unit).astype(whole)) / (unit * width))
    heavy = (share >= 1) | (share == per_law(share, "max"))
    surplus = xp.round(share * unit).astype(whole) - unit
    deficit, excess = xp.where(heavy, 0, xp.maximum(-surplus, 0)), xp.maximum(surplus, 0) * heavy
    place = xp.where(heavy, running(excess), running(deficit) - deficit)

    # In this order, an entry's alias is the next heavy entry of its distribution, or else the last.
    order = xp.lexsort((~heavy, place, head))
    heavy, place, deficit, share = (lookup(x, order) for x in (heavy, place, deficit, share))
    passed = xp.cumsum(heavy, dtype=np.int32)
    heavies = scatter(xp.zeros(size + 1, np.int32), xp.where(heavy, passed - 1, size), order, "set")
    alias = lookup(heavies, xp.minimum(passed, per_law(passed, "max") - 1))
    threshold = xp.where(heavy, xp.clip(1 - (running(deficit) - place) / unit, 0, 1), share)
    return (
        scatter(xp.zeros_like(threshold), order, threshold, "set"),
        scatter(xp.zeros_like(alias), order, alias, "set"),
    )
