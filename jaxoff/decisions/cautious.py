"""The default's policy for a given caution: the logged behavior, tilted where the data allows."""

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.arrays import Array, divide
from jaxoff.decisions.evidence import Evidence, normalised
from jaxoff.decisions.iteration import Choice, iterate

FEWEST_STEPS = 3
_SLACK = 1e-5
_RARELY = 1e-4  # A chance per step of lacking data that is too small to matter.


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
    return normalised(weight)
