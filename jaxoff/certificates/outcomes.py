"""Converts counts into a flat list of weighted outcomes, from which a value is bounded below.

Rewards are in units of the range of returns. An extra state, S, stands for the start: its action 0
leads to an episode's first state. An extra action, A, takes the probability that the policy leaves
unassigned.
"""

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.certificates.question import SIGNS, Question
from jaxoff.data.counts import Counts, Tally
from jaxoff.runtime import Array, cast, concrete, divide, lookup, namespace, pytree, scatter
from jaxoff.runtime.tuning import rounded_up


@pytree
class Atoms:
    """E outcomes, the point masses (atoms) of the pairs' empirical distributions.

    A *gap* is a value's height above `floor`. Each outcome stands for `count` steps of its pair
    that had the gap y = base + carry x gap(next state).

    Attributes:
        pair: The flat index into `policy`.
        carry: The factor on the next state's gap: the discount, 1 for a start, and 0 if the episode
            terminates or the next state is unknown.
        policy: The target, completed by the extra action.
        settled: A known lower bound on each pair's gap: in a terminal state the gap of the value 0,
            and otherwise 0.
        initial: The known start law, or all mass on the extra state.
        floor: The least return.
    """

    pair: Int[Array, " E"]
    next_state: Int[Array, " E"]
    carry: Float[Array, " E"]
    base: Float[Array, " E"]
    count: Float[Array, " E"]
    policy: Float[Array, "S+1 A+1"]
    settled: Float[Array, "S+1 A+1"]
    initial: Float[Array, " S+1"]
    floor: Float[Array, ""]

    def gaps(self, of_states: Float[Array, " S+1"]) -> Float[Array, " E"]:
        """Return each outcome's y, given the states' gaps."""
        return (self.base + self.carry * lookup(of_states, self.next_state)).clip(min=0)

    def per_pair(self, x: Float[Array, "E ..."]) -> Float[Array, "S+1 A+1 ..."]:
        """Sum over each pair's outcomes."""
        zeros = namespace(self, x).zeros((self.policy.size, *x.shape[1:]), x.dtype)
        return scatter(zeros, self.pair, x).reshape(*self.policy.shape, *x.shape[1:])

    def per_atom(self, x: Float[Array, "S+1 A+1"]) -> Float[Array, " E"]:
        """Give each outcome its pair's entry."""
        return lookup(x.ravel(), self.pair)

    def arrivals(self, flow: Float[Array, " E"]) -> Float[Array, " S+1"]:
        """Return the discounted flow into each state."""
        zeros = namespace(self, flow).zeros(len(self.policy), flow.dtype)
        return scatter(zeros, self.next_state, self.carry * flow)

    @property
    def visits(self) -> Float[Array, "S+1 A+1"]:
        """The number of steps of each pair."""
        return self.per_pair(self.count)

    def scaled(self, factor: Array) -> "Atoms":
        """Return the same outcomes, seen `factor` times as often."""
        return dataclasses.replace(self, count=self.count * factor)

    def padded(self, size: int) -> "Atoms":
        """Fill up to `size` outcomes with ones that have no count."""
        names = "pair", "next_state", "carry", "base", "count"
        return dataclasses.replace(self, **{x: _padded(getattr(self, x), size) for x in names})


# How `vmap` takes the result of `both_sides` apart.
SIDES = Atoms(None, None, None, 0, 0, None, 0, None, 0)


def both_sides(counts: Counts, question: Question, capacity: int | None = None) -> Atoms:
    """Return the outcomes for the interval's lower end and its upper end, stacked.

    Steps that the discount stopped are left out, since a stop is independent of the outcome. From
    concrete counts, outcomes that never happened are dropped, as are those of pairs that the policy
    never uses. From traced counts, spare cells are dropped if at most `capacity` cells have a
    count.
    """
    xp, dtype = namespace(counts, question), question.policy.dtype
    states, actions = question.policy.shape
    starts = cast(counts.starts * (question.initial is None), dtype)
    first = [
        np.full(states, states * (actions + 1), np.int32),
        np.arange(states, dtype=np.int32),
        np.ones(states, dtype),
        np.zeros((2, states), dtype),
        xp.stack([starts, starts]),
    ]
    later = _step_columns(counts, question, capacity)
    columns = _compressed([xp.concatenate(x, axis=-1) for x in zip(later, first, strict=True)])
    terminal = ~counts.layout.available.any(axis=1)
    return Atoms(*[*columns, *_targets(question, terminal), question.floors])


def _step_columns(counts: Counts, question: Question, capacity: int | None) -> list[Array]:
    """Return the first five fields of `Atoms`, for the cells and the censored steps."""
    xp, layout, dtype = namespace(counts, question), counts.layout, question.policy.dtype
    own, actions = np.arange(question.policy.size, dtype=np.int32), counts.num_actions
    pair = xp.append(layout.cell_pair, own)
    shown = np.arange(len(pair)) < layout.next_state.size
    onward = question.discount * xp.append(~layout.terminated, own >= 0)
    tally = jax.tree.map(xp.append, counts.cells, counts.censored)
    used = lookup(question.policy.ravel(), pair) > 0
    bins = pair, xp.append(layout.next_state, own // actions), onward, shown, used, tally
    kept = _kept(used & (tally.count > 0), capacity and capacity + own.size)
    pair, next_state, onward, shown, used, tally = jax.tree.map(lambda x: xp.asarray(x)[kept], bins)

    reward, count = _two_rewards(tally)
    base = cast(reward / question.span, dtype)
    base -= xp.tile((1 - onward)[None] * question.floors[:, None], 2)
    # A censored step is valued as if the least return followed. The two-point distribution can
    # stand for its bin only if that clips no reward; otherwise the whole bin gets the gap 0.
    base = xp.where(xp.tile(shown[None] | (base[:, : len(pair)] >= 0), 2), base, 0)
    twice = [xp.tile(x, 2) for x in (pair + pair // actions, next_state, onward * shown)]
    return [*twice, base, cast(count * xp.tile(used, 2)[None], dtype)]


def _kept(mask: Bool[Array, " N"], most: int | None) -> Int[Array, " M"] | slice:
    if concrete(mask):
        return np.flatnonzero(mask)
    return slice(None) if most is None else jax.numpy.argsort(~mask)[:most]


def _two_rewards(tally: Tally) -> tuple[Float[Array, "2 2*C"], Float[Array, "2 2*C"]]:
    """Replace each bin's rewards by the worst distribution with their minimum, mean and variance.

    That distribution has two points, one of them the minimum. This returns the points and their
    counts. The second row of each is for the negated rewards.
    """
    xp, dtype = namespace(tally), tally.sum.dtype
    count, eps = cast(tally.count, dtype), np.finfo(dtype).eps
    low, high = (xp.where(count > 0, x, 0) for x in (tally.minimum, tally.maximum))
    least, size = xp.stack([low, -high]), xp.maximum(abs(low), abs(high))
    excess, width = SIGNS[:, None] * tally.mean[None] - least, high - low
    # Adding n numbers one by one can be off by n roundings; docs/proofs.md bounds the variance's.
    error = (count + 8) * eps * size
    first = xp.clip(excess - error, 0, width)
    second = tally.variance + 3 * error * width + xp.minimum(excess + error, width) ** 2
    step = xp.clip(xp.where(first > 0, divide(second, first), 0), first, width)
    above = count * divide(first, step)
    return xp.concatenate([least, least + step], 1), xp.concatenate([count - above, above], 1)


def _compressed(columns: list[Array]) -> list[Array]:
    """Drop concrete outcomes with no count, and pad to a round size to limit recompilation."""
    if not concrete(columns):
        return columns
    seen = (columns[-1] > 0).any(axis=0)
    size = 64 * rounded_up(int(seen.sum()) // 64 + 1)
    return [_padded(x[..., seen], size) for x in columns]


def _padded(x: Array, size: int) -> Array:
    return namespace(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])


def _targets(question: Question, terminal: Bool[Array, " S"]) -> tuple[Array, Array, Array]:
    xp, dtype = namespace(question, terminal), question.policy.dtype
    states, actions = question.policy.shape
    start = cast(np.arange(actions + 1) == 0, dtype)
    policy = xp.concatenate([completed(question.policy), start[None]])
    ended = xp.append(terminal, False)[:, None] & (np.arange(actions + 1) == actions)[None]
    known = question.initial
    initial = np.arange(states + 1) == states if known is None else xp.append(known, 0)
    return policy, -question.floors[:, None, None] * ended[None], cast(initial, dtype)


def completed(policy: Float[Array, "S A"]) -> Float[Array, "S A+1"]:
    """Put the mass that a policy leaves out on one more action."""
    missing = (1 - policy.sum(axis=1, keepdims=True)).clip(min=0)
    return namespace(policy).concatenate([policy, missing], axis=1)
