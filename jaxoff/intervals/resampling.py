"""Re-estimates values with random weights on the clusters."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxoff.data.arrays import Array, kernel, lookup, scatter
from jaxoff.data.counts import Counts, Tally
from jaxoff.estimators.model import estimate
from jaxoff.intervals.clusters import Steps
from jaxoff.intervals.loops import release
from jaxoff.intervals.problem import Problem, frequencies, split
from jaxoff.solvers.quantity import evaluated, start_value


@kernel()
def resample(
    key: PRNGKeyArray,
    numbers: Array,
    problem: Problem,
    steps: Steps,
    policies: Float[Array, "M S A"],
    logged: Bool[Array, "M S"],
    released: Bool[Array, "M S A"],
) -> Float[Array, "B M"]:
    """Return the policies' values in each of the resamples with these `numbers`.

    The weights are exponential, as in the Bayesian bootstrap. Unlike draws with replacement,
    they never lose a pair or an exit, so a model that can be solved stays so.
    """
    model, size = problem.model, len(steps.owner)
    reward = model.pair_reward if problem.known_reward else None
    initial = model.initial if problem.known_initial else None

    def one(number: Array) -> Array:
        weight = jax.random.exponential(jax.random.fold_in(key, number), (size,), problem.dtype)
        counts = _reweighted(problem, steps, jnp.pad(weight, (0, 1)))
        mdp, behavior = estimate(counts, model.discount, reward, initial), frequencies(counts)

        def value(each: tuple[Array, Array]) -> Array:
            freed = release(mdp, counts, each[1])
            return evaluated(start_value, freed, each[0], problem.horizon)

        return jax.lax.map(
            value, (jnp.where(logged[..., None], behavior[None], policies), released)
        )

    return jax.vmap(one)(numbers)


def _reweighted(problem: Problem, steps: Steps, weight: Float[Array, " N+1"]) -> Counts:
    """Return counts and sums of rewards, which are all that a model needs, under these weights."""
    counts, each = problem.counts, lookup(weight, steps.cluster)
    empty = jnp.zeros_like(problem.bins.count)
    totals = (
        split(counts.layout, scatter(empty, steps.bin, x)) for x in (each, each * steps.reward)
    )
    olds: tuple[Tally, ...] = counts.cells, counts.stopped, counts.censored
    cells, stopped, censored = (
        dataclasses.replace(old, count=count, sum=total)
        for old, count, total in zip(olds, *totals, strict=True)
    )
    started = lookup(weight, steps.owner) * (steps.first >= 0)
    starts = scatter(jnp.zeros_like(counts.starts), jnp.maximum(steps.first, 0), started)
    return Counts(counts.layout, cells, stopped, censored, starts, counts.valid)
