"""Programs of random splits, in which the crowd sampler and state elimination are written.

A *split* moves a binomial share of one entry of an array of counts to other entries. A program runs
its splits in blocks of equal width, so that one compiled binomial draw serves all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, cast, divide, lookup, namespace, possible, pytree, scatter
from jaxoff.runtime.tuning import rounded_up, tuning
from jaxoff.sampling import bits, draws
from jaxoff.sampling.bits import Word

NOWHERE = -1


class Splits(NamedTuple):
    """M splits. Each takes units from its `origin`, and adds them to up to three `destinations`.

    Each unit moves with odds `go : stay`. Where `loop` is set, units stay in their origin, and each
    adds a geometric number instead: how often it goes before it first stays. Splits run in order of
    `level`, and those of one level do not depend on each other.
    """

    level: Int[np.ndarray, " M"]
    loop: Bool[np.ndarray, " M"]
    origin: Int[Array, " M"]
    destinations: Int[Array, "M 3"]
    go: Float[Array, " M"]
    stay: Float[Array, " M"]


@pytree
class Program:
    """Splits in B blocks of width W. A block holds `size` splits, either all loops or no loops.

    For a loop, `chance` is its odds. For another split it is the smaller of the probabilities to go
    and to stay, since rounding leaves that one accurate. `flipped` is set if it is the one to stay.
    """

    size: Int[Array, " B"]
    loop: Bool[Array, " B"]
    origin: Int[Array, "B W"]
    destinations: Int[Array, "B W D"]
    chance: Float[Array, "B W"]
    flipped: Bool[Array, "B W"]


def joined(parts: Sequence[Splits]) -> Splits:
    """Concatenate lists of splits."""
    return Splits(*(namespace(part).concatenate(part) for part in zip(*parts, strict=True)))


def multinomial(
    head: Int[Array, " E"], weight: Float[Array, " E"], first_level: int = 0
) -> tuple[Splits, Float[Array, " E"]]:
    """Return splits that draw one multinomial for each run of entries, by their weights.

    `head` gives the first entry of each entry's run, where the run's count starts. The array is
    halved repeatedly, and a run is split wherever a cut falls inside it. The second result holds
    each run's total weight at its head.
    """
    xp, parts = namespace(head, weight), []
    depth = max(len(head) - 1, 1).bit_length()
    for height in range(depth):
        cut = np.arange(2**height, len(head), 2 ** (height + 1), dtype=np.int32)
        left = xp.maximum(cut - 2**height, lookup(head, cut))
        go = xp.where(left < cut, lookup(weight, cut), 0)
        kept = possible(go > 0)
        destinations = np.stack([cut[kept], *[np.full(len(kept), NOWHERE, np.int32)] * 2], axis=1)
        level, loop = np.full(len(kept), first_level + depth - height), np.zeros(len(kept), bool)
        parts.append(
            Splits(level, loop, left[kept], destinations, go[kept], lookup(weight, left[kept]))
        )
        weight = scatter(weight, left, go)
    return joined(parts), weight


def program(splits: Splits, num_counts: int, num_destinations: int) -> Program:
    """Pack splits into blocks, for an array of `num_counts` counts."""
    xp = namespace(splits)
    order = np.argsort(2 * splits.level + splits.loop, kind="stable")
    groups, first, sizes = np.unique(
        (2 * splits.level + splits.loop)[order], return_index=True, return_counts=True
    )
    typical = max(len(order), 1) / max(len(groups), 1)
    width = int(np.clip(2 ** int(np.log2(typical)), *tuning().block_widths))
    blocks = -(-sizes // width)
    slot = np.arange(len(order)) + np.repeat((np.cumsum(blocks) - blocks) * width - first, sizes)
    shape = (rounded_up(int(blocks.sum())), width)

    def placed(x: Array, fill: float) -> Array:
        base = np.full((shape[0] * width, *x.shape[1:]), fill, x.dtype)
        return scatter(base, slot, lookup(x, order), "set").reshape(shape + x.shape[1:])

    share = divide(xp.minimum(splits.go, splits.stay), splits.go + splits.stay)
    chance = xp.where(splits.loop, divide(splits.go, splits.stay), share)
    destinations = xp.where(splits.destinations == NOWHERE, num_counts, splits.destinations)
    return Program(
        size=np.bincount(slot // width, minlength=shape[0]).astype(np.int32),
        loop=np.pad(np.repeat(groups % 2 == 1, blocks), (0, shape[0] - blocks.sum())),
        origin=placed(cast(splits.origin, np.int32), num_counts),
        destinations=placed(cast(destinations[:, :num_destinations], np.int32), num_counts),
        chance=placed(chance, 0),
        flipped=placed(~splits.loop & (splits.go > splits.stay), False),
    )


def run(
    splits: Program, streams: Word, counts: Int[Array, "C D"]
) -> tuple[Int[Array, "C D"], Float[Array, " D"]]:
    """Run a program on D datasets.

    Also return how many units each dataset gained, as a float so that it cannot overflow.
    """
    real, spare = draws.real_dtype(), len(counts)
    grows = splits.destinations.shape[-1] > 1

    def block(carry: tuple[Array, Array], inputs: tuple[Array, Program]) -> tuple[tuple, None]:
        (counts, growth), (index, this) = carry, inputs
        own = bits.split(streams, index)
        units = jnp.where(this.origin[:, None] < spare, lookup(counts, this.origin).clip(0), 0)
        trials = units.astype(real)
        chance = jnp.broadcast_to(this.chance.astype(real)[:, None], trials.shape)
        if grows:
            trials, chance = jax.lax.cond(
                this.loop, _as_poisson, lambda *x: x[2:], own, this.size, trials, chance
            )
        drawn = draws.binomial(bits.split(own, 1), trials, chance, this.size)
        moved = jnp.where(this.flipped[:, None], units - drawn, drawn)
        counts = scatter(counts, this.origin, jnp.where(this.loop, 0, -moved))
        for destination in this.destinations.T:
            counts = scatter(counts, destination, moved)
        if grows:
            new = (this.loop | (this.destinations[:, 1] < spare))[:, None]
            growth += jnp.where(new, moved, 0).sum(axis=0, dtype=real)
        return (counts, growth), None

    start = jnp.pad(counts, [(0, 1), (0, 0)]), jnp.zeros(counts.shape[1], real)
    (counts, growth), _ = jax.lax.scan(block, start, (jnp.arange(len(splits.size)), splits))
    return counts[:-1], growth


def _as_poisson(streams: Word, size: Array, entries: Array, odds: Array) -> tuple[Array, Array]:
    """Return binomial parameters whose draw is negative binomial.

    A negative binomial is a Poisson draw with a gamma-distributed mean, and a binomial with very
    many trials is Poisson.
    """
    # The cap is above the count limit, so an overflow is still detected, but it cannot wrap around.
    mean = jnp.minimum(
        odds * draws.gamma(bits.split(streams, 0), entries, size), 1.004 * draws.count_limit()
    )
    return jnp.full_like(mean, draws.poisson_trials()), mean / draws.poisson_trials()
