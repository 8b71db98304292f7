"""Writes the difference of two policies' values as the value of one policy in a larger model.

The model has three layers, each a copy of the logged one. In the first, nothing is paid, and the
two policies act as one for as long as they can. When they part, a fair coin chooses between the
second layer, which follows the first policy, and the third, which follows the other with negated
rewards. What the two have in common thus cancels. docs/proofs.md has the identity.
"""

import dataclasses

import numpy as np

from jaxoff.certificates.batches import Batches
from jaxoff.certificates.outcomes import Atoms, both_sides
from jaxoff.certificates.question import SIGNS, Question
from jaxoff.data.counts import Counts, Tally
from jaxoff.runtime import namespace


def difference_of(first: Question, second: Question) -> Question:
    """Ask for the first policy's value less the second's. Its policy is what they share."""
    xp = namespace(first, second)
    shared = xp.minimum(first.num_pairs, second.num_pairs)
    return dataclasses.replace(
        first,
        policy=xp.minimum(first.policy, second.policy),
        limits=-SIGNS * (first.limits[1] - first.limits[0]),
        num_pairs=first.num_pairs + second.num_pairs + shared,
    )


def coupled(
    counts: Counts, first: Question, second: Question, capacity: int | None, batches: Batches | None
) -> Atoms:
    """Return the outcomes of the three layers.

    In batches, a step that several layers use is divided equally among them.
    """
    xp, question = namespace(counts, first, second, batches), difference_of(first, second)
    free = dataclasses.replace(
        counts, cells=_unpaid(counts.cells), censored=_unpaid(counts.censored)
    )
    unpaid = batches and batches._replace(tally=_unpaid(batches.tally))
    together = both_sides(free, question, capacity, unpaid)
    nowhere = np.zeros(counts.num_states, first.policy.dtype)
    one, other = (
        both_sides(counts, dataclasses.replace(x, initial=nowhere), capacity, batches)
        for x in (first, second)
    )
    flipped = {x: xp.flip(getattr(other, x), -2) for x in ("base", "count", "settled")}
    layers = together, one, dataclasses.replace(other, **flipped)

    states, width = together.policy.shape
    shared = together.policy * (np.arange(width) < width - 1)[None]  # Omissions may differ.
    zeros = 0 * shared
    policy = xp.block([
        [shared, (one.policy - shared) / 2, (other.policy - shared) / 2],
        [zeros, one.policy, zeros],
        [zeros, zeros, other.policy],
    ])  # fmt: skip
    choice = xp.concatenate([together.choice + k * shared.size for k in range(3)], axis=1)
    users = (xp.stack([shared, one.policy, other.policy]) > 0).sum(axis=0, dtype=shared.dtype)
    users = xp.append(users[:-1], np.ones(width, shared.dtype)).clip(min=1)
    counted = [x.count / x.per_atom(users)[None, None] if batches else x.count for x in layers]
    return Atoms(
        pair=xp.concatenate([x.pair + k * shared.size for k, x in enumerate(layers)]),
        next_state=xp.concatenate([x.next_state + k * states for k, x in enumerate(layers)]),
        carry=xp.concatenate([x.carry for x in layers]),
        base=xp.concatenate([x.base for x in layers], axis=-1),
        count=xp.concatenate(counted, axis=-1),
        choice=xp.tile(choice, (3, 1)),
        policy=policy,
        settled=xp.concatenate([x.settled for x in layers], axis=-1),
        initial=xp.pad(together.initial, (0, 2 * states)),
        floor=together.floor,
    )


def _unpaid(tally: Tally) -> Tally:
    return Tally.of(tally.count, 0 * tally.sum)
