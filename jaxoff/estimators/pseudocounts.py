"""Estimators that add imaginary samples to a pair's n real ones."""

import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, divide, promoting
from jaxoff.data.counts import Counts
from jaxoff.estimators.rows import Rows


@promoting
def deterministic_favored(counts: Counts, discount: Float[Array, ""]) -> Rows:
    """Add sqrt(n) samples to the most frequent outcome, shared equally among ties.

    Karabag and Topcu propose it for nearly deterministic models. It beats the sample mean where
    one outcome's probability is above `jo.bounds.favored_crossover`, and loses elsewhere.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.figure_one(0.25), [0, 0], 25)
    >>> model = jo.estimate(counts, 1.0, estimator=jo.estimators.deterministic_favored)
    >>> bool(model.to_dense()[0, 0, 0] > jo.estimate(counts, 1.0).to_dense()[0, 0, 0])
    True
    """
    layout, count, extra = counts.layout, counts.cells.count, _root(counts.outcomes)
    favored = (count == layout.per_cell(layout.per_pair(count, "max"))).astype(count.dtype)
    bonus = favored * layout.per_cell(extra / layout.per_pair(favored))
    return Rows(divide(count + bonus, layout.per_cell(counts.outcomes + extra)))


@promoting
def minimax(counts: Counts, discount: Float[Array, ""]) -> Rows:
    """Spread sqrt(n) samples evenly over all states.

    A row's expected squared L2 error is then (1 - 1 / S) / (sqrt(n) + 1)^2 whatever the truth,
    which is the least worst case for a fixed n.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 9)
    >>> jo.estimate(counts, 1.0, estimator=jo.estimators.minimax).to_dense()[0, 0].tolist()
    [0.125, 0.875]
    """
    return _smoothed(counts, _root(counts.outcomes))


@promoting
def dirichlet(counts: Counts, discount: Float[Array, ""], *, concentration: ArrayLike = 1) -> Rows:
    """Add `concentration` samples to every state: the posterior mean under a Dirichlet prior.

    A pair without data gets the prior's uniform row. The default is Laplace's rule; set another
    with `functools.partial`.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 6)
    >>> jo.estimate(counts, 1.0, estimator=jo.estimators.dirichlet).to_dense()[0, 0].tolist()
    [0.125, 0.875]
    """
    prior = checks.scalar("concentration", concentration, 0, jnp.inf, "()")
    return _smoothed(counts, jnp.full_like(counts.outcomes, prior * counts.num_states))


def _root(n: Float[Array, "S A"]) -> Float[Array, "S A"]:
    return jnp.where(n > 0, jnp.sqrt(jnp.where(n > 0, n, 1)), 0)


def _smoothed(counts: Counts, extra: Float[Array, "S A"]) -> Rows:
    total = counts.outcomes + extra
    return Rows(divide(counts.cells.count, counts.layout.per_cell(total)), divide(extra, total))
