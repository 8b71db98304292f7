"""One policy on one dataset: its estimate, and the same with unseen pairs at their extremes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxoff.estimators.moments import informative_steps, sample_variances
from jaxoff.intervals import corrections, missing
from jaxoff.intervals.corrections import OUTWARD
from jaxoff.intervals.influence import Imputed, Linear, Values, linearise, unknown_successor
from jaxoff.intervals.missing import Misses, Plausible
from jaxoff.intervals.problem import Problem, Target
from jaxoff.intervals.rare_pairs import RarePairs, rare_pairs
from jaxoff.runtime import Array, concrete, in_parallel, lookup, namespace, pytree

T = TypeVar("T")


@pytree
class Fit:
    """All that an interval needs to know of one policy.

    Attributes:
        target: The policy.
        loops: The pairs whose loop is taken for an accident, with the value that they get instead.
        values: Its values in the estimated model.
        point: Its estimate.
        low: The estimate if every unseen pair has the lowest plausible value.
        high: The same for the highest.
        unseen: The probability that each pair is the first unseen one that an episode meets.
        rare: How much of its use of unseen pairs chance explains.
        plausible: What the log may have missed.
        noise: The standard deviation of r + discount * v(s') within a typical pair.
        num_returns: How many of the policy's returns the log is worth.
    """

    target: Target
    loops: Imputed
    values: Values
    point: Linear
    low: Linear
    high: Linear
    unseen: Float[Array, "S A"]
    rare: RarePairs
    plausible: Plausible
    noise: Float[Array, ""]
    num_returns: Float[Array, ""]

    @property
    def reached(self) -> Float[Array, "S A"]:
        """The occupancy up to the first unseen pair, that pair included."""
        return self.low.occupancy


def for_each(
    function: Callable[..., T], items: Sequence[Any], *shared: Any, parallel: bool = False
) -> list[T]:
    """Return `function(item, *shared)` for each item. Traced, the function is compiled once."""
    if concrete(items, shared):
        first, rest = [function(items[0], *shared)], items[1:]  # The first call compiles.
        run = in_parallel if parallel else map
        return [*first, *run(lambda item: function(item, *shared), rest)]
    stacked = jax.tree.map(lambda *x: jax.numpy.stack(x), *items)
    results = jax.lax.map(lambda item: function(item, *shared), stacked)
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(items))]


class Unfinished(NamedTuple):
    """The state in which each episode was left, and the discount on what it would still earn."""

    state: Int[Array, " N"]
    weight: Float[Array, " N"]


def fit(
    target: Target,
    problem: Problem,
    returns: Float[Array, " N"],
    unfinished: Unfinished | None = None,
) -> Fit:
    """Evaluate a policy, given the `returns` of the log's episodes. A failed solve gives NaN."""
    xp, steps, settings = namespace(problem, target, returns), problem.steps, problem.settings
    loops, (point, values, continuing) = _without_accidents(problem, target, returns.mean())
    number = missing.num_returns(
        steps.visits.sum(), problem.counts.starts.sum(), point.occupancy.sum()
    )
    if unfinished is not None:  # What a cut episode has earned so far is no return.
        returns = returns + unfinished.weight * lookup(values.states, unfinished.state)
    seen = xp.stack([returns.min(), returns.max()])
    plausible = missing.plausible(problem, values, seen, number)
    ends = [
        missing.unseen_pairs(problem, loops.pairs, plausible.returns[i], OUTWARD[i]) for i in (0, 1)
    ]
    low = high = point
    if xp is not np or (np.isfinite(point.value) and point.occupancy[ends[0].pairs].any()):
        (low, _, continuing), (high, _, _) = for_each(linearise, ends, problem, target)
    onward = ends[0].pairs * unknown_successor(steps) * continuing * (settings.discount > 0)
    unseen = xp.where(ends[0].whole, low.occupancy, onward)
    noise = _typical_noise(problem, values, (plausible.extreme[1] - plausible.extreme[0]).max())
    lacking = ends[0].whole | (ends[0].pairs & (settings.discount > 0))
    rare = rare_pairs(problem, values, point.occupancy, lacking)
    return Fit(target, loops, values, point, low, high, unseen, rare, plausible, noise, number)


def _without_accidents(
    problem: Problem, target: Target, mean_return: Float[Array, ""]
) -> tuple[Imputed, tuple[Linear, Values, Array]]:
    """Solve the model. A pair in an accidental loop is followed by the log's mean return."""
    none, discount = np.zeros(target.probabilities.shape, bool), problem.settings.discount
    loops = Imputed(none, mean_return + none.astype(problem.dtype), none)
    ends = problem.settings.horizon is not None or (concrete(discount) and discount < 1)
    if ends or concrete(problem, target):
        solved = linearise(loops, problem, target)
        if ends or np.isfinite(solved[0].value):
            return loops, solved
    loops = loops._replace(pairs=missing.accidental_loops(problem, target))
    return loops, linearise(loops, problem, target)


def _typical_noise(problem: Problem, values: Values, width: Float[Array, ""]) -> Float[Array, ""]:
    """Pool the standard deviation of r + discount * v(s') within pairs.

    The widest spread that fits in `width` gets one degree of freedom, for logs that have none.
    """
    counts, discount, xp = problem.counts, problem.settings.discount, namespace(problem, values)
    known, steps = problem.settings.reward is not None, informative_steps(counts, discount)
    squares = steps * sample_variances(counts, discount, values.later, known_reward=known)
    return xp.sqrt((squares.sum() + width**2 / 4) / (xp.maximum(steps - 1, 0).sum() + 1))


def sample_sizes(problem: Problem) -> Float[Array, "S A"]:
    """Return 1 over the largest weight that a step has in each pair's estimate."""
    steps = problem.steps
    return namespace(steps).where(steps.decided > 0, steps.decided / steps.growth, steps.visits)


def pair_variances(problem: Problem, estimate: Linear, noise: Array) -> Float[Array, "S A"]:
    """Return each pair's part of the variance if steps are uncorrelated, as in a Markov model."""
    bins, size = problem.bins, sample_sizes(problem)
    squares = problem.per_pair(bins.count * estimate.outcome**2 + bins.spread * estimate.reward**2)
    single = corrections.single_step_variance(noise * estimate.occupancy, size)
    return corrections.bessel(size) * squares + single + problem.steps.visits * estimate.choice**2


def stepwise_variance(problem: Problem, estimate: Linear, noise: Array) -> Float[Array, ""]:
    """Return the sum of those parts, and of the starts' part."""
    starts = problem.counts.starts
    of_starts = corrections.bessel(starts.sum()) * (starts * estimate.start**2).sum()
    return pair_variances(problem, estimate, noise).sum() + of_starts


def misses(problem: Problem, ours: Fit, theirs: Fit) -> Misses:
    """Return how far a missed step would move our estimate less theirs."""
    xp, plausible = namespace(problem, ours, theirs), ours.plausible

    def outward(change: Float[Array, "2 ..."]) -> Float[Array, "2 ..."]:
        return xp.stack([-change.min(axis=0), change.max(axis=0)])

    # For the two policies' occupancies x and surprises y, x y - x' y' = (x - x') y + x' (y - y').
    used = (ours.reached - theirs.reached)[None]
    later = missing.successor_range(problem, ours.values.later - theirs.values.later)
    onward = ours.values.onward - theirs.values.onward
    apart = theirs.reached[None] * (problem.settings.discount * later[:, None, None] - onward[None])

    def action(fit: Fit) -> Float[Array, "2 S"]:
        uses = fit.reached.sum(axis=1) * fit.target.logged
        return uses[None] * (plausible.returns[:, None] - fit.values.states[None])

    return Misses(
        typical=outward(used * plausible.typical),
        extreme=outward(used * plausible.extreme) + outward(apart),
        action=outward(action(ours) - action(theirs)),
    )


def unseen_reach(problem: Problem, ours: Fit, theirs: Fit, z: float | None) -> Float[Array, " 2"]:
    """Return how far unseen pairs may move our estimate less theirs, down and up.

    Those that the logger may avoid, by `RarePairs.avoided` at this `z`, may be worth anything. With
    None, all may. A pair that both policies meet differs between them only by what follows it.
    """
    xp, fits = namespace(problem, ours, theirs), (ours, theirs)
    shares = [1 if z is None else x.rare.avoided(x.unseen.sum(), z) for x in fits]
    own, other = (
        share * OUTWARD * (xp.stack([x.low.value, x.high.value]) - x.point.value)
        for x, share in zip(fits, shares, strict=True)
    )
    common = xp.minimum(shares[0] * ours.unseen, shares[1] * theirs.unseen).sum()
    assumed = OUTWARD * (ours.plausible.returns - theirs.plausible.returns[::-1])
    later = missing.successor_range(problem, ours.values.later - theirs.values.later)
    cancelled = xp.maximum(assumed - problem.settings.discount * OUTWARD * later, 0)
    return xp.maximum(own + other[::-1] - common * cancelled, 0)


def nothing_like(fit: Fit) -> Fit:
    """Return the fit of a policy that is worth exactly 0, from which a value is a difference."""
    xp = namespace(fit)
    return jax.tree.map(lambda x: xp.broadcast_to(x.dtype.type(0), x.shape), fit)
