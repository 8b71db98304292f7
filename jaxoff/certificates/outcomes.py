"""Converts counts into a flat list of weighted outcomes, from which a value is bounded.

Rewards are in units of the range of returns. An extra state, S, stands for the start: its action 0
leads to an episode's first state. An extra action, A, takes the probability that the policy leaves
unassigned. Pairs are numbered through the table that includes both.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.certificates.batches import Batches, starts_of
from jaxoff.certificates.question import Question
from jaxoff.data.counts import Counts, Tally
from jaxoff.runtime import Array, cast, concrete, divide, lookup, namespace, pytree, scatter
from jaxoff.runtime.tuning import bucket


@pytree
class Atoms:
    """E outcomes, the point masses (atoms) of the empirical distributions of P pairs.

    A *gap* is a value's height above `floor`. Each outcome stands for `count` steps of its pair
    that had the gap y = base + carry x gap(next state). The leading axes are the batch, if the
    steps are in batches, and the side: first for the rewards, and then for the negated rewards.

    Attributes:
        carry: The factor on the next state's gap: the discount, 1 for a start, and 0 if the episode
            terminates or the next state is unknown.
        choice: The pairs of which each state's gap is a mixture.
        policy: Their weights in it.
        settled: A known lower bound on each pair's gap: in a terminal state the gap of the value 0,
            and otherwise 0.
        initial: The known start law. What that lacks, or else all mass, is on the extra state.
        floor: The least return.
    """

    pair: Int[Array, " E"]
    next_state: Int[Array, " E"]
    carry: Float[Array, " E"]
    base: Float[Array, "*lead E"]
    count: Float[Array, "*lead E"]
    choice: Int[Array, "S K"]
    policy: Float[Array, "S K"]
    settled: Float[Array, "*sides P"]
    initial: Float[Array, " S"]
    floor: Float[Array, "*sides"]

    def per_pair(self, x: Float[Array, "E ..."]) -> Float[Array, "P ..."]:
        """Sum over each pair's outcomes."""
        return _summed(x, self.pair, self.settled.shape[-1])

    def per_atom(self, x: Float[Array, "P ..."]) -> Float[Array, "E ..."]:
        """Give each outcome its pair's entry."""
        return lookup(x, self.pair)

    def onward(self, of_states: Float[Array, " S"]) -> Float[Array, " E"]:
        """Return the part of each outcome's y that its next state contributes."""
        return self.carry * lookup(of_states, self.next_state)

    def mixed(self, of_pairs: Float[Array, " P"]) -> Float[Array, " S"]:
        """Average over each state's pairs."""
        return (self.policy * lookup(of_pairs, self.choice)).sum(axis=1)

    def arrivals(self, flow: Float[Array, "E ..."]) -> Float[Array, "S ..."]:
        """Sum over the outcomes that lead to each state."""
        return _summed(flow, self.next_state, len(self.policy))

    def demand(self, flow: Float[Array, "S Q"]) -> Float[Array, "P Q"]:
        """Divide flows through the states among their pairs. This is the transpose of `mixed`."""
        shares = (self.policy[..., None] * flow[:, None]).reshape(self.policy.size, -1)
        return _summed(shares, self.choice.ravel(), self.settled.shape[-1])


def _summed(x: Array, index: Array, size: int) -> Array:
    return scatter(namespace(x, index).zeros((size, *x.shape[1:]), x.dtype), index, x)


# How `vmap` takes the sides apart.
SIDES = Atoms(None, None, None, 0, 0, None, None, 0, None, 0)


def both_sides(
    counts: Counts, question: Question, capacity: int | None, batches: Batches | None = None
) -> Atoms:
    """Return the outcomes for the interval's lower end and its upper end, stacked.

    Steps that the discount stopped are left out, since a stop is independent of the outcome. From
    concrete counts, outcomes that never happened are dropped, as are those of pairs that the policy
    never uses. From traced counts, spare cells are dropped if at most `capacity` cells have a
    count.
    """
    xp, dtype = namespace(counts, question, batches), question.policy.dtype
    *columns, tally = _bins(counts, question)
    choice, policy, settled, initial = _targets(question, ~counts.layout.available.any(axis=1))
    used = lookup(policy.ravel(), columns[0]) > 0
    if question.initial is not None:
        used &= np.arange(len(used)) < len(used) - counts.num_states
    room = capacity and capacity + question.policy.size + counts.num_states
    kept = _kept(used & (tally.count > 0), room)
    tally = _in_batches(batches, kept, len(used)) if batches else _taken(tally, kept)
    pair, next_state, onward, shown, used = _taken((*columns, used), kept)

    reward, count = _two_rewards(tally)
    points = count.shape[-1] // len(pair) if len(pair) else 1
    shift = xp.tile((1 - onward)[None] * question.floors[:, None], points)
    base = cast(reward / question.span, dtype) - _like(shift, reward)
    count = cast(count, dtype) * _like(xp.tile(used, points), count)
    # A censored step is valued as if the least return followed. The two-point distribution can
    # stand for its bin only if that clips no reward; otherwise the whole bin gets the gap 0.
    fits = xp.tile(_like(shown, count) | (base[..., : len(pair)] >= 0), points)
    repeated = [xp.tile(x, points) for x in (pair, next_state, onward * shown)]
    columns = [*repeated, xp.where(fits, base, 0), count]
    return Atoms(*[*columns, choice, policy, settled, initial, question.floors])


def _like(x: Array, other: Array) -> Array:
    return x.reshape((1,) * (other.ndim - x.ndim) + x.shape)


def _bins(counts: Counts, question: Question) -> tuple[Array, Array, Array, Array, Tally]:
    """Return each bin's pair, next state, discount, whether it shows its outcome, and its tally."""
    xp, layout, dtype = namespace(counts, question), counts.layout, question.policy.dtype
    (states, actions), cells = question.policy.shape, layout.next_state.size
    own, first = (np.arange(n, dtype=np.int32) for n in (states * actions, states))
    pair = xp.concatenate([layout.cell_pair.ravel(), own, 0 * first + states * actions])
    next_state = xp.concatenate([layout.next_state.ravel(), own // actions, first])
    onward = question.discount * xp.append(~layout.terminated, own >= 0)
    shown = np.repeat([True, False, True], [cells, len(own), states])
    starts = starts_of(counts)
    tally = jax.tree.map(
        lambda *x: xp.concatenate([y.ravel() for y in x]), counts.cells, counts.censored, starts
    )
    onward = xp.append(onward, np.ones(states, dtype))
    return pair + pair // actions, next_state, onward, shown, tally


def _kept(mask: Bool[Array, " N"], most: int | None) -> Int[Array, " M"]:
    if concrete(mask):
        return np.flatnonzero(mask)
    everything = most is None or most >= len(mask)
    return np.arange(len(mask)) if everything else jax.numpy.argsort(~mask)[:most]


def _taken(tree: Any, kept: Int[Array, " M"]) -> Any:
    return jax.tree.map(lambda x: lookup(x, kept), tree)


def _in_batches(batches: Batches, kept: Int[Array, " M"], num_bins: int) -> Tally:
    shape = len(batches.shares), len(kept)
    place = scatter(np.full(num_bins + 1, -1, np.int32), kept, np.arange(len(kept)), "set")
    place = lookup(place, batches.bin)
    index = namespace(place, batches).where(
        place < 0, shape[0] * shape[1], batches.batch * shape[1] + place
    )
    return batches.tally.gathered(index, shape)


def _two_rewards(tally: Tally) -> tuple[Float[Array, "... 2 C"], Float[Array, "... 2 C"]]:
    """Replace each bin's rewards by the worst distribution with their minimum, mean and variance.

    That distribution has two points, one of them the minimum. This returns all the first points
    and then all the second, and their counts. The second side is for the negated rewards.
    """
    xp, dtype = namespace(tally), tally.sum.dtype
    tally = jax.tree.map(lambda x: x[..., None, :], tally)
    count, eps = cast(tally.count, dtype), np.finfo(dtype).eps
    low, high = (xp.where(count > 0, x, 0) for x in (tally.minimum, tally.maximum))
    least = xp.concatenate([low, -high], -2)
    if concrete(tally) and (low == high).all():  # Most simulated rewards need only one point.
        return least, np.broadcast_to(count, least.shape)
    size = xp.maximum(abs(low), abs(high))
    excess, width = xp.concatenate([tally.mean, -tally.mean], -2) - least, high - low
    # Adding n numbers one by one can be off by n roundings; docs/proofs.md bounds the variance's.
    error = (count + 8) * eps * size
    first = xp.clip(excess - error, 0, width)
    second = tally.variance + 3 * error * width + xp.minimum(excess + error, width) ** 2
    step = xp.clip(xp.where(first > 0, divide(second, first), 0), first, width)
    above = count * divide(first, step)
    return xp.concatenate([least, least + step], -1), xp.concatenate([count - above, above], -1)


def _targets(question: Question, terminal: Bool[Array, " S"]) -> tuple[Array, ...]:
    """Return the fields of `Atoms` from `choice` to `initial`."""
    xp, dtype = namespace(question, terminal), question.policy.dtype
    states, actions = question.policy.shape
    start = cast(np.arange(actions + 1) == 0, dtype)
    policy = xp.concatenate([completed(question.policy), start[None]])
    choice = np.arange(policy.size, dtype=np.int32).reshape(policy.shape)
    ended = xp.append(terminal, False)[:, None] & (np.arange(actions + 1) == actions)[None]
    known = question.initial
    initial = np.arange(states + 1) == states if known is None else completed(known[None])[0]
    return choice, policy, -question.floors[:, None] * ended.ravel()[None], cast(initial, dtype)


def compacted(whole: Atoms, *others: Atoms) -> tuple[Atoms, ...]:
    """Merge each state's pairs of which nothing is known into one, so that work follows the data.

    Each state gets its own such pair, since two mixtures of unknown gaps need not be equal. The
    others, which may have only pairs that `whole` has, are renumbered alike.
    """
    if not concrete(whole, others):
        return whole, *others
    known = (whole.per_pair(whole.count[0]) > 0) | (whole.settled > 0).any(axis=0)
    kept = known[whole.choice] & (whole.policy > 0)
    states, width = bucket(len(kept), 8, 32), bucket(int(kept.sum(axis=1).max()), 4, 4)
    number = ((states + known.cumsum() - 1) * known).astype(np.int32)
    columns = np.argsort(~kept, axis=1, kind="stable")[:, :width]
    choice, policy = (
        _padded(np.take_along_axis(x, columns, 1), states, width)
        for x in (number[whole.choice], whole.policy * kept)
    )
    settled = np.pad(whole.settled[:, known], [(0, 0), (states, 0)])
    fields = {
        "choice": np.column_stack([choice, np.arange(states, dtype=np.int32)]),
        "policy": completed(policy),
        "settled": _padded(settled, bucket(settled.shape[1], 32, 128)),
        "initial": _padded(whole.initial, states),
    }
    return tuple(
        _compressed(dataclasses.replace(x, pair=number[x.pair], **fields)) for x in (whole, *others)
    )


def _compressed(atoms: Atoms) -> Atoms:
    """Drop the outcomes with no count."""
    seen = (atoms.count > 0).any(axis=tuple(range(atoms.count.ndim - 1)))
    size, names = bucket(int(seen.sum()), 64), ("pair", "next_state", "carry", "base", "count")
    return dataclasses.replace(
        atoms, **{x: _padded(getattr(atoms, x)[..., seen], size) for x in names}
    )


def _padded(x: np.ndarray, *shape: int) -> np.ndarray:
    """Fill up the last axes with zeros. Round sizes limit recompilation."""
    shape = (*x.shape[: -len(shape)], *shape)
    return np.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def completed(policy: Float[Array, "S A"]) -> Float[Array, "S A+1"]:
    """Put the mass that a policy leaves out on one more action."""
    missing = (1 - policy.sum(axis=1, keepdims=True)).clip(min=0)
    return namespace(policy).concatenate([policy, missing], axis=1)
