"""What counts say about each pair besides its mean: how often it was tried, and how noisy it is."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.counts import Counts, frequencies
from jaxoff.data.mdp import MDP
from jaxoff.estimators.moments import informative_steps, sample_variances
from jaxoff.runtime import Array, ArrayLike, divide, pytree
from jaxoff.solvers.backup import lookahead
from jaxoff.solvers.chain import Chain, induce
from jaxoff.solvers.checked import from_start
from jaxoff.solvers.horizon import values_within
from jaxoff.solvers.linear.resolvent import resolvent


def evaluated(
    model: MDP, policy: Float[Array, "S A"], horizon: int | None, charge: ArrayLike = 0
) -> tuple[Float[Array, ""], Float[Array, " S"], Float[Array, "S A"], Float[Array, "S A"]]:
    """Return a policy's value, which is NaN if it has none, and its v, q and occupancy.

    Each step also costs its state's `charge`. Under a horizon, q is a mean over the steps at which
    the policy is in the state.
    """

    def charged(policy: Array, charge: ArrayLike) -> Chain:
        chain = induce(model, policy)
        return dataclasses.replace(chain, reward=chain.reward - charge)

    def within(policy: Array, charge: Array) -> tuple[Array, Array]:
        values = values_within(charged(policy, charge), horizon or 1)[0]
        return (model.initial * values).sum(), values

    if horizon is None:
        chain = charged(policy, charge)
        inverse = resolvent(chain)
        values = jnp.where(inverse.trusted, inverse.apply(chain.reward), 0)
        solved, uses = from_start(model, inverse.trusted), inverse.apply_transposed(model.initial)
        value, q = (model.initial * values).sum(), lookahead(model, values)
    else:
        differentiated = jax.value_and_grad(within, (0, 1), has_aux=True)
        (value, values), (slope, cost) = differentiated(policy, charge + 0 * model.initial)
        solved, uses, q = jnp.array(True), -cost, divide(slope, -cost[:, None])
    return (
        jnp.where(solved & (model.discount >= 0), value, jnp.nan),
        values,
        q,
        uses[:, None] * policy,
    )


@pytree
class Evidence:
    """What the search needs to know of one set of counts.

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
        stays: Each pair's discounted chance of staying in its state.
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
    stays: Float[Array, "S A"]

    @property
    def missing(self) -> Float[Array, "S A"]:
        """The chance that as much data again would lack each pair."""
        return jnp.exp2(-self.steps)


def measure(
    counts: Counts, model: MDP, allowed: Bool[Array, "S A"], known_reward: bool, horizon: int | None
) -> Evidence:
    """Measure the noise in float counts, under the values v of the logged behavior."""
    logged, steps = frequencies(counts), informative_steps(counts, model.discount)
    kept = logged * allowed
    kept = jnp.where(kept.sum(axis=1, keepdims=True) > 0, kept, allowed)
    value, values, _, occupancy = evaluated(model, logged, horizon)
    q = lookahead(model, values)
    variance = sample_variances(counts, model.discount, values, known_reward=known_reward)

    # The spread of all the steps lends each state one degree of freedom, for those with none.
    overall = divide((steps * (variance + (q - values[:, None]) ** 2)).sum(), steps.sum())
    freedom = jnp.maximum(steps - 1, 0).sum(axis=1, keepdims=True) + 1
    noise = jnp.sqrt(((steps * variance).sum(axis=1, keepdims=True) + overall) / freedom)
    worst = jnp.where(steps > 0, q - jnp.sqrt(variance), jnp.inf).min()
    layout = model.layout
    looping = (layout.next_state == layout.pair[:, None] // model.num_actions) & ~layout.terminated
    return Evidence(
        model=model,
        steps=steps,
        logged=logged,
        value=value,
        occupancy=occupancy,
        behavior=normalised(kept),
        restricted=(model.available & ~allowed).any(axis=1),
        noise=noise,
        error=jnp.sqrt(jnp.maximum(variance, noise**2) / jnp.maximum(steps, 1)),
        stake=jnp.maximum(values[:, None] - worst, 0),
        stays=model.discount * layout.per_pair(model.probability * looping),
    )


def normalised(weight: Float[Array, "S A"]) -> Float[Array, "S A"]:
    """Scale each row to sum to 1, or leave it at 0."""
    # XLA multiplies by a reciprocal, which would leave a sure action just short of 1.
    total = weight.sum(axis=1, keepdims=True)
    return jnp.where((weight > 0) & (weight == total), 1, divide(weight, total))
