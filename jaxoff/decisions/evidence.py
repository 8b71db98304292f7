"""What counts say about each pair besides its mean: how often it was tried, and how noisy it is."""

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.counts import Counts, Tally, frequencies
from jaxoff.data.layout import successor_values
from jaxoff.data.mdp import MDP
from jaxoff.intervals.slopes import linearise
from jaxoff.runtime import Array, divide, pytree


def informative_steps(counts: Counts, discount: Array) -> Float[Array, "S A"]:
    """Count each pair's steps that show r + discount * v(s'). At discount 0, all of them do."""
    return jnp.where(discount > 0, counts.outcomes, counts.visits)


def sample_variances(
    counts: Counts, discount: Array, values: Float[Array, " S"], *, known_reward: bool
) -> Float[Array, "S A"]:
    """Return the variance of r + discount * v(s') over those steps. Known rewards add none."""
    layout, cells, steps = counts.layout, counts.cells, informative_steps(counts, discount)
    paid, within = _moments(cells, known_reward)
    mean = paid + discount * successor_values(layout, values)
    hidden = [
        (x.count * (discount == 0), *_moments(x, known_reward))
        for x in (counts.stopped, counts.censored)
    ]
    centre = divide(layout.per_pair(cells.count * mean) + sum(n * m for n, m, _ in hidden), steps)
    squares = layout.per_pair(cells.count * (within + (mean - layout.per_cell(centre)) ** 2))
    return divide(squares + sum(n * (v + (m - centre) ** 2) for n, m, v in hidden), steps)


def _moments(tally: Tally, known_reward: bool) -> tuple[Array, Array]:
    """Return the mean and the variance of each bin's rewards."""
    if known_reward:
        return jnp.zeros_like(tally.sum), jnp.zeros_like(tally.sum)
    return tally.mean, tally.variance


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


def measure(
    counts: Counts, model: MDP, allowed: Bool[Array, "S A"], known_reward: bool
) -> Evidence:
    """Measure the noise in float counts, under the values v of the logged behavior."""
    logged, steps = frequencies(counts), informative_steps(counts, model.discount)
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
        behavior=normalised(kept),
        restricted=(model.available & ~allowed).any(axis=1),
        noise=noise,
        error=jnp.sqrt(jnp.maximum(variance, noise**2) / jnp.maximum(steps, 1)),
        stake=jnp.maximum(values[:, None] - worst, 0),
    )


def normalised(weight: Float[Array, "S A"]) -> Float[Array, "S A"]:
    """Scale each row to sum to 1, or leave it at 0."""
    # XLA multiplies by a reciprocal, which would leave a sure action just short of 1.
    total = weight.sum(axis=1, keepdims=True)
    return jnp.where((weight > 0) & (weight == total), 1, divide(weight, total))
