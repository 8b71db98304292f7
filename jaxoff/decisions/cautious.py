"""The default's policy for a given caution: the logged behavior, tilted where the data allows."""

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.arrays import Array, divide, pytree
from jaxoff.data.counts import Counts, frequencies
from jaxoff.data.mdp import MDP
from jaxoff.decisions.evidence import sample_sizes, sample_variances
from jaxoff.decisions.iteration import Choice, iterate
from jaxoff.intervals.slopes import linearise

FEWEST_STEPS = 3
_SLACK = 1e-5
_RARELY = 1e-4  # A chance per step of lacking data that is too small to matter.


@pytree
class Evidence:
    """What the search needs to know of one set of counts, whatever the caution.

    Attributes:
        model: Their model.
        steps: Each pair's steps that show an outcome.
        logged: The logged frequencies.
        value: Their value in the model.
        occupancy: Their occupancy.
        behavior: The logged frequencies among the allowed actions.
        restricted: The states in which some action is not allowed.
        noise: The standard deviation of r + discount * v(s') within each state's pairs.
        error: Each pair's standard error, by that or its own spread, whichever is larger.
        stake: How far each state's value lies above the worst that a step has led to.
    """

    model: MDP
    steps: Float[Array, "S A"]
    logged: Float[Array, "S A"]
    value: Float[Array, ""]
    occupancy: Float[Array, "S A"]
    behavior: Float[Array, "S A"]
    restricted: Bool[Array, " S"]
    noise: Float[Array, "S 1"]
    error: Float[Array, "S A"]
    stake: Float[Array, "S 1"]

    @property
    def missing(self) -> Float[Array, "S A"]:
        """The chance that as much data again would lack each pair."""
        return jnp.exp2(-self.steps)


def weigh(counts: Counts, model: MDP, allowed: Bool[Array, "S A"], known_reward: bool) -> Evidence:
    """Measure the noise in float counts, under the values v of the logged behavior."""
    logged, steps = frequencies(counts), sample_sizes(counts, model.discount)
    kept = logged * allowed
    kept = jnp.where(kept.sum(axis=1, keepdims=True) > 0, kept, allowed)
    solved = linearise(model, logged, 0 * logged, None)
    values, q = solved.values, model.reward + solved.expected
    variance = sample_variances(counts, model.discount, values, known_reward=known_reward)

    # The spread of all the steps lends each state one degree of freedom, for those with none.
    overall = divide((steps * (variance + (q - values[:, None]) ** 2)).sum(), steps.sum())
    freedom = jnp.maximum(steps - 1, 0).sum(axis=1, keepdims=True) + 1
    noise = jnp.sqrt(((steps * variance).sum(axis=1, keepdims=True) + overall) / freedom)
    worst = jnp.where(steps > 0, q - jnp.sqrt(variance), jnp.inf).min()
    return Evidence(
        model=model,
        steps=steps,
        logged=logged,
        value=solved.value,
        occupancy=solved.slopes.occupancy,
        behavior=_normalised(kept),
        restricted=(model.available & ~allowed).any(axis=1),
        noise=noise,
        error=jnp.sqrt(jnp.maximum(variance, noise**2) / jnp.maximum(steps, 1)),
        stake=jnp.maximum(values[:, None] - worst, 0),
    )


def cautious(evidence: Evidence, caution: Float[Array, ""]) -> Choice:
    """Maximise the value less the charges that `propose` describes."""
    behavior, steps, noise = evidence.behavior, evidence.steps, evidence.noise
    stiffness = caution * noise / jnp.sqrt(jnp.maximum(steps.sum(axis=1, keepdims=True), 1))
    usable = behavior * (steps >= FEWEST_STEPS)
    price = evidence.error - (behavior * evidence.error).sum(axis=1, keepdims=True)
    price += evidence.stake * evidence.missing

    def respond(q: Float[Array, "S A"]) -> tuple[Array, Array]:
        policy = tilted(usable, q - price, stiffness)
        distance = divide((policy - behavior) ** 2, behavior)
        # A charge below 0 would pay the policy for going round in circles.
        charge = jnp.maximum((policy * price + stiffness / 2 * distance).sum(axis=1), 0)
        better = (((policy - behavior) * q).sum(axis=1) > charge) & usable.any(axis=1)
        return jnp.where(better[:, None], policy, behavior), jnp.where(better, charge, 0)

    return iterate(evidence.model, behavior, respond, _SLACK)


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
    return _normalised(weight)


def _normalised(weight: Float[Array, "S A"]) -> Float[Array, "S A"]:
    # XLA multiplies by a reciprocal, which would leave a sure action just short of 1.
    total = weight.sum(axis=1, keepdims=True)
    return jnp.where((weight > 0) & (weight == total), 1, divide(weight, total))
