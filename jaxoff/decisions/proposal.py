"""The default's proposal: a policy that departs from the logger as far as the data warrants."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.counts import Counts, added, as_floats, check_counts
from jaxoff.decisions.evidence import Evidence, evaluated, measure, normalised
from jaxoff.decisions.iteration import iterate, iterate_within
from jaxoff.intervals.fit import for_each
from jaxoff.intervals.problem import Settings
from jaxoff.runtime import (
    Array,
    ArrayLike,
    concrete,
    divide,
    fetched,
    kernel,
    namespace,
    promoting,
    pytree,
)

CAUTION = 0.25
FEWEST_STEPS = 3
_SLACK = 1e-5
_RARELY = 1e-4  # A chance per step of lacking data that is too small to matter.
Fitted = tuple[Float[Array, "S A"], Evidence]


@pytree
class Proposal:
    """A policy that is yet to be tested.

    Attributes:
        policy: The probabilities, with a row of zeros in the states that are left as logged.
        caution: The caution. NaN if traced inputs were invalid.
        scores: The gain of the policy that is fitted to each set of counts, in the other's model.
    """

    policy: Float[Array, "S A"]
    caution: Float[Array, ""]
    scores: Float[Array, " 2"]


@pytree
class Search:
    """Which policies may be proposed, and how boldly. See `propose`."""

    allowed: Bool[Array, "S A"]
    caution: ArrayLike = CAUTION
    deterministic: bool = jax.tree.static(default=False)


@promoting
def propose(
    first: Counts,
    second: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    allowed: ArrayLike = None,
    horizon: int | None = None,
    deterministic: bool = False,
    caution: ArrayLike = CAUTION,
) -> Proposal:
    """Propose a better policy from two independent sets of counts in the same layout.

    Let b be the logged frequencies, n the counts, and sigma(s) the noise in r + discount * v(s').
    The policy maximises its value in the estimated model, less these charges for each step in a
    state where it departs from b:

        caution * sigma / sqrt(n(s)) * sum((pi - b) ** 2 / b) / 2    for the departure,
        sum((pi - b) * the pair's standard error)                    for moving to thinner data,
        sum(pi * 2 ** -n(s, a)) * (v(s) - the worst outcome)         for pairs too rare to score.

    There it takes only actions with 3 steps or more, and it turns greedy as data grows. It is
    fitted to both sets. That is no guarantee: `jo.improve` also tests it.

    Args:
        first: Half of the data.
        second: The other half.
        discount: From 0 to 1.
        reward: The [S, A] mean rewards, if known.
        initial: The [S] start probabilities or the start state, if known.
        allowed: [S, A] booleans. Where no allowed action was logged, they get equal shares.
        horizon: Count only this many steps. The policy is still the same at every step.
        deterministic: Take one action in each state that the counts show.
        caution: The factor on the first charge.

    >>> mdp, uniform = jo.envs.chain(2), np.full((2, 2), 0.5)
    >>> halves = [jo.sample_counts(jax.random.key(i), mdp, uniform, 100) for i in range(2)]
    >>> jo.decisions.propose(*halves, discount=0.9).policy.tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    valid, layout = _check_alike(first, second), first.layout
    available, dtype = layout.available, first.cells.sum.dtype
    allowed = available if allowed is None else checks.mask("allowed", allowed, available.shape)
    some = (allowed & available).any(axis=1) | ~available.any(axis=1)
    valid &= checks.require(some, "allowed leaves state {0} without an action")
    if reward is not None:
        reward = checks.numeric("reward", reward, available.shape)
        valid &= checks.finite("reward", reward)
    if initial is not None:
        initial, start_valid = checks.start_law(initial, first.num_states, dtype)
        valid &= start_valid
    caution = checks.scalar("caution", caution, 0, np.inf, "[)")
    discount, both = (
        checks.discount_factor(discount, valid & (caution >= 0)),
        _summed(first, second),
    )
    xp, horizon = namespace(both, discount, allowed), checks.limit("horizon", horizon)
    if initial is None:
        starts = xp.where(both.starts.any(), both.starts, allowed.any(axis=1)).astype(dtype)
        initial = divide(starts, starts.sum())
    settings = Settings(discount, reward, initial, horizon=horizon)
    search = Search(allowed & available, caution, bool(deterministic))
    sets = [as_floats(x) for x in (both, first, second)]
    (policy, _), *folds = for_each(fitted, sets, settings, search)
    flag = xp.where(discount >= 0, 1, np.nan).astype(policy.dtype)
    return Proposal(
        flag * policy, flag * caution.astype(flag.dtype), flag * cross_scores(folds, horizon)[0]
    )


def _summed(first: Counts, second: Counts) -> Counts:
    tallies: dict[str, Any] = {
        x: added(getattr(first, x), getattr(second, x)) for x in ("cells", "stopped", "censored")
    }
    return dataclasses.replace(first, **tallies, starts=first.starts + second.starts)


def _check_alike(first: Counts, second: Counts) -> Bool[Array, ""]:
    valid = check_counts(first) & check_counts(second)
    message = "the two sets of counts have different layouts; count both at full capacity"
    for ours, theirs in zip(*map(jax.tree.leaves, (first.layout, second.layout)), strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(message)
        same = np.array_equal(ours, theirs) if concrete(ours, theirs) else (ours == theirs).all()
        valid &= checks.require(same, message)
    return valid


def fitted(counts: Counts, settings: Settings, search: Search) -> Fitted:
    """Return the policy that `propose` fits to some counts, and what was measured of them."""
    return _fitted(as_floats(counts), settings, search)


@kernel()
def _fitted(counts: Counts, settings: Settings, search: Search) -> Fitted:
    model, horizon = settings.model(counts), settings.horizon
    allowed = search.allowed & model.available
    evidence = measure(counts, model, allowed, settings.reward is not None, horizon)
    behavior, steps = evidence.behavior, evidence.steps
    caution = jnp.asarray(search.caution, steps.dtype) * (not search.deterministic)
    stiffness = (
        caution * evidence.noise / jnp.sqrt(jnp.maximum(steps.sum(axis=1, keepdims=True), 1))
    )
    usable = behavior * (steps >= FEWEST_STEPS)
    price = evidence.error - (behavior * evidence.error).sum(axis=1, keepdims=True)
    # A rebate for staying put could be collected again and again, to pay for any other action.
    price = jnp.maximum(price, price * (1 - evidence.stays))
    price += evidence.stake * evidence.missing

    def respond(q: Float[Array, "S A"]) -> tuple[Array, Array]:
        policy = tilted(usable, q - price, stiffness)
        distance = divide((policy - behavior) ** 2, behavior)
        # A charge below 0 would pay the policy for going round in circles.
        charge = jnp.maximum((policy * price + stiffness / 2 * distance).sum(axis=1), 0)
        better = (((policy - behavior) * q).sum(axis=1) > charge) & usable.any(axis=1)
        return jnp.where(better[:, None], policy, behavior), jnp.where(better, charge, 0)

    if horizon is None:
        policy = iterate(model, behavior, respond, _SLACK).policy
    else:
        policy = iterate_within(model, behavior, respond, horizon)
    if not search.deterministic:
        return jnp.where(left_out(evidence, policy)[:, None], 0, policy), evidence
    scores = jnp.where(usable > 0, evaluated(model, policy, horizon)[2] - price, -jnp.inf)
    unchanged = (policy == behavior).all(axis=1) & usable.any(axis=1)
    action = jnp.where(unchanged, scores.argmax(axis=1), policy.argmax(axis=1))
    listed = (counts.visits.any(axis=1) | evidence.restricted) & allowed.any(axis=1)
    return jax.nn.one_hot(action, policy.shape[1], dtype=policy.dtype) * listed[:, None], evidence


def cross_scores(
    folds: Sequence[Fitted], horizon: int | None
) -> tuple[Float[Array, " F"], Float[Array, " F"]]:
    """Score the folds in twos: return each one's gain in the other's model, and its variance."""
    crossed = [(policy, folds[i ^ 1][1]) for i, (policy, _) in enumerate(folds)]
    found = for_each(lambda x: fetched(_cross_score(x[0], x[1], horizon)), crossed, parallel=True)
    gains, variances = (namespace(found).stack(x) for x in zip(*found, strict=True))
    return gains, variances


@kernel("horizon")
def _cross_score(
    policy: Float[Array, "S A"], other: Evidence, horizon: int | None
) -> tuple[Array, Array]:
    # A pair with few steps says little, and may loop by accident. So it counts in part as logged.
    # The mass set aside is summed, since a rounding error in 1 - kept would be a way out of loops.
    aside = (policy * other.missing).sum(axis=1, keepdims=True) + ~policy.any(axis=1, keepdims=True)
    policy = policy * (1 - other.missing) + aside * other.logged
    value, _, _, occupancy = evaluated(other.model, policy, horizon)
    # However long a policy stays in a state, each entry can lose no more than is at stake.
    entries = occupancy.sum(axis=1, keepdims=True) - (occupancy * other.stays).sum(
        axis=1, keepdims=True
    )
    most = (entries + other.occupancy) * jnp.maximum(other.stake.max(), other.error)
    errors = jnp.minimum(abs(occupancy - other.occupancy) * other.error, most)
    gain, variance = value - other.value, (errors**2).sum()
    return jnp.where(jnp.isfinite(gain), gain, 0), jnp.where(jnp.isfinite(gain), variance, 0)


def left_out(evidence: Evidence, policy: Float[Array, "S A"]) -> Bool[Array, " S"]:
    """Mark the unchanged states in which the frequencies are a poor copy of the behavior."""
    thin = (evidence.behavior * evidence.missing).sum(axis=1) > _RARELY
    return (policy == evidence.behavior).all(axis=1) & thin & ~evidence.restricted


def tilted(
    behavior: Float[Array, "S A"], scores: Float[Array, "S A"], stiffness: Float[Array, "S 1"]
) -> Float[Array, "S A"]:
    """Maximise sum(pi * scores) - stiffness / 2 * sum((pi - b) ** 2 / b) in each state.

    The solution is proportional to b * max(scores - level, 0). Each set of top actions suggests
    a level, and the highest is the true one. Without stiffness, the top actions share the mass.
    An action with b = 0 gets none, and b need not sum to 1.
    """
    taken = behavior > 0
    scores = jnp.where(taken, scores - jnp.where(taken, scores, -jnp.inf).max(1, keepdims=True), 0)
    order = jnp.argsort(-scores, axis=1)
    mass, total = (
        jnp.take_along_axis(x, order, axis=1).cumsum(axis=1) for x in (behavior, behavior * scores)
    )
    level = jnp.where(mass > 0, divide(total - stiffness, mass), -jnp.inf).max(1, keepdims=True)
    weight = jnp.where(taken, behavior * jnp.maximum(scores - level, 0), 0)
    weight = jnp.where(weight.any(axis=1, keepdims=True), weight, behavior * (scores == 0))
    return normalised(weight)
