"""Models whose state also holds the step, or the step and the previous state and action.

Call such a state a *context*. Each leads only to contexts of the next step, so the model needs no
linear solve. Its value is the plain model's, plus that model's errors weighted by how much the
policy uses each context and action. Where the log shows no action, the plain model fills in.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.episodes import Episodes, cluster_of, pairs
from jaxoff.importance.residuals import Residuals
from jaxoff.intervals import corrections
from jaxoff.intervals.analysis import step_discount
from jaxoff.intervals.problem import Problem, Target
from jaxoff.runtime import (
    Array,
    anywhere,
    cast,
    divide,
    lookup,
    namespace,
    pytree,
    run_heads,
    run_starts,
    scatter,
    sort_order,
)
from jaxoff.verdicts.opinion import Opinion

_MAX_STEP, _NEGLIGIBLE = 4096, 1e-9  # Later steps, and those discounted below this, are left out.


@pytree
class Timeline:
    """The steps of some episodes, as the recursions over time need them.

    Attributes:
        episodes: The episodes.
        episode: Each step's episode.
        step: Its place in the episode.
        pair: Its pair.
        counted: Whether the value from the start depends on it.
        onward: What the next step counts for: the discount, or 0 after an end or at the horizon.
        followed: Whether that next step is in the log, and counted.
        moves: How many of each episode's steps are followed.
        law: The start distribution.
        start: The share of it that each first step stands for.
    """

    episodes: Episodes
    episode: Int[Array, " T"]
    step: Int[Array, " T"]
    pair: Int[Array, " T"]
    counted: Bool[Array, " T"]
    onward: Float[Array, " T"]
    followed: Bool[Array, " T"]
    moves: Int[Array, " N"]
    law: Float[Array, " S"]
    start: Float[Array, " T"]

    def previous(self, x: Int[Array, " T"]) -> Int[Array, " T"]:
        """Return 1 + `x` at the step before, and 0 at an episode's first step."""
        xp = namespace(self, x)
        return xp.where(self.step > 0, xp.roll(x, 1) + 1, 0)


def timeline(episodes: Episodes, problem: Problem) -> Timeline:
    """Arrange some episodes. Only those that were seen to start are counted."""
    xp, settings, discount = namespace(episodes, problem), problem.settings, step_discount(problem)
    episode, first, mask = cast(episodes.episode, np.intp), episodes.initial_state, episodes.mask
    step = (xp.arange(len(episode), dtype=np.int32) - lookup(episodes.boundaries, episode)) * mask
    depth = np.log(_NEGLIGIBLE) / xp.log(xp.clip(discount, _NEGLIGIBLE**2, 0.999))
    counted = lookup(xp.append(first >= 0, False), episode) & (step <= depth)
    counted &= step < min(settings.horizon or _MAX_STEP, _MAX_STEP)
    goes_on = ~episodes.terminated & ~episodes.stopped & (step + 1 < (settings.horizon or np.inf))
    starts = scatter(xp.zeros_like(problem.counts.starts), xp.maximum(first, 0), first >= 0)
    law = divide(starts, starts.sum()) if settings.initial is None else settings.initial
    start = lookup(divide(law, starts), episodes.state * mask) * (counted & (step == 0))
    onward, followed = discount * (counted & goes_on), xp.roll(counted & (step > 0), -1)
    moves = scatter(xp.zeros(len(first) + 1, np.int32), episode, followed)[:-1]
    pair = cast(pairs(episodes), np.intp)  # NumPy would widen it at every use as an index.
    return Timeline(episodes, episode, step, pair, counted, onward, followed, moves, law, start)


def grouped(first: Int[Array, " T"], second: Int[Array, " T"], size: int) -> Int[Array, " T"]:
    """Give the steps that agree in two keys the same number, below T. `second` is below `size`."""
    order = sort_order([first, second], [len(first), size])
    heads = run_heads(run_starts(lookup(first, order), lookup(second, order)))
    return cast(scatter(heads, order, heads, "set"), np.intp)


def totals(x: Array, group: Int[Array, " T"], dtype: np.dtype) -> Float[Array, " T"]:
    """Give each step the sum of `x` over its group, which is numbered below T."""
    return lookup(scatter(namespace(x, group).zeros(len(group), dtype), group, x), group)


class Contexts(NamedTuple):
    """The steps, grouped by a richer state.

    Attributes:
        context: Each step's context.
        cell: Its context and action.
        sizes: The counted steps of its context, and of its cell.
        followers: The steps of its cell that are followed.
        carry: The factor by which its weight passes on to the next step.
    """

    context: Int[Array, " T"]
    cell: Int[Array, " T"]
    sizes: Float[Array, "2 T"]
    followers: Float[Array, " T"]
    carry: Float[Array, " T"]


def by_step(steps: Timeline) -> Contexts:
    """Put the step in the state."""
    episodes = steps.episodes
    state = steps.pair // episodes.num_actions
    return _with_actions(
        steps, grouped(steps.counted * (steps.step + 1), state, episodes.num_states)
    )


def by_history(steps: Timeline, timed: Contexts) -> Contexts:
    """Add the previous state and action to the contexts of `by_step`."""
    size = steps.episodes.available.size + 1
    return _with_actions(steps, grouped(timed.context, steps.previous(steps.pair), size))


def _with_actions(steps: Timeline, context: Int[Array, " T"]) -> Contexts:
    """An episode that is cut off hands its weight on to its cell's others, as in Kaplan-Meier."""
    size, dtype = steps.episodes.num_actions, steps.onward.dtype
    cell = grouped(context, steps.pair % size, size)
    sizes = namespace(steps).stack([totals(steps.counted, x, dtype) for x in (context, cell)])
    followers = totals(steps.followed, cell, dtype)
    carry = steps.followed * divide(totals(steps.onward, cell, dtype), followers)
    return Contexts(context, cell, sizes, followers, carry)


def refitted(
    steps: Timeline, contexts: Contexts, target: Target, residuals: Residuals, known_start: bool
) -> tuple[Opinion, Float[Array, " T"]]:
    """Estimate a policy's value in the model of these contexts. Also return each step's weight.

    Where the policy acts as logged, all the steps of a context count alike.
    """
    xp, (context, cell, sizes, followers, carry) = (
        namespace(steps, contexts, target, residuals),
        contexts,
    )
    dtype, episodes, following = residuals.error.dtype, steps.episodes, xp.roll(context, -1)
    logged = lookup(xp.repeat(target.logged, episodes.num_actions), steps.pair)
    # Each cell's number lies within its context's range, so the two kinds cannot clash.
    alike, size = xp.where(logged, context, cell), xp.where(logged, *sizes)
    share = lookup(xp.where(target.logged[:, None], 1, target.probabilities).ravel(), steps.pair)
    share = divide(share, size).astype(dtype) * steps.counted

    nothing, error = xp.zeros(len(cell), dtype), residuals.error + logged * residuals.advantage
    mass = _passed(steps, scatter(nothing, context, steps.start), context, following, share * carry)
    weight = lookup(mass, context) * share
    ahead = scatter(nothing, context, share * error)
    ahead = _passed(steps, ahead, following, context, share * carry, backwards=True)
    value = (steps.law * residuals.start).sum() + (weight * error).sum()

    later = lookup(ahead, following)
    usual = divide(totals(later * steps.followed, cell, dtype), followers)
    outcome = error + steps.onward * usual + carry * (later - usual)
    outcome -= divide(totals(outcome * steps.counted, alike, dtype), size) * (size > 1)
    influence = weight * outcome * xp.sqrt(corrections.bessel(size))
    terms = _per_episode(steps, influence)
    if not known_start:
        first, started = episodes.initial_state, episodes.initial_state >= 0
        opening = _per_episode(steps, lookup(ahead, context) * (steps.start > 0))
        worth = lookup(residuals.start, xp.maximum(first, 0)) + opening
        terms += divide((worth - value) * started, started.sum().astype(dtype))

    live = (steps.law[: episodes.num_states] * episodes.available.any(axis=1)).sum()
    cut = (weight * steps.onward * (followers == 0)).sum()
    beyond = live - steps.start.sum() + mass.sum() - weight.sum() + cut
    used = _per_episode(steps, weight)
    sums = scatter(xp.zeros_like(terms), cluster_of(episodes), terms)
    return Opinion(
        value,
        sums,
        xp.where(beyond > np.finfo(dtype).eps ** 0.5, beyond, 0),
        divide(used.sum() ** 2, (used**2).sum()),
    ), weight


def products(steps: Timeline, ratio: Float[Array, " T"]) -> Float[Array, " T"]:
    """Return the discounted product of `ratio` over each step's episode so far."""
    xp = namespace(steps, ratio)
    own, gain = xp.arange(len(ratio), dtype=np.int32), ratio * steps.onward * steps.followed
    return _passed(steps, steps.start, own, xp.roll(own, -1), gain) * ratio


def _per_episode(steps: Timeline, x: Float[Array, " T"]) -> Float[Array, " N"]:
    nothing = namespace(steps, x).zeros(steps.episodes.num_episodes + 1, x.dtype)
    return scatter(nothing, steps.episode, x)[:-1]


def _passed(
    steps: Timeline,
    x: Float[Array, " T"],
    source: Int[Array, " T"],
    sink: Int[Array, " T"],
    gain: Float[Array, " T"],
    *,
    backwards: bool = False,
) -> Float[Array, " T"]:
    """Add `gain * x[source]` to `x[sink]` for each step that is followed, in order of time."""
    xp, first = namespace(steps, x, source, sink, gain), steps.episodes.boundaries[:-1]
    moves = steps.moves
    if xp is np:
        x, order = x.copy(), np.argsort(-moves, kind="stable")
        first, going = first[order], len(moves) - np.bincount(moves).cumsum()[:-1]
        for step in range(len(going))[:: -1 if backwards else 1]:
            at = first[: going[step]] + step
            np.add.at(x, sink[at], gain[at] * x[source[at]])
        return x

    def turn(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, x = carry
        step = moves.max() - 1 - done if backwards else done
        active = (step >= 0) & (step < moves)
        at = xp.where(active, first + step, 0)
        moved = xp.where(active, lookup(gain, at) * lookup(x, lookup(source, at)), 0)
        return done + 1, scatter(x, lookup(sink, at), moved)

    start = xp.int32(0), xp.asarray(x)
    return jax.lax.while_loop(lambda carry: anywhere(carry[0] < moves), turn, start)[1]
