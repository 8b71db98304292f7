"""The transition estimators: functions from counts and the discount to `Rows`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Real

from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.runtime import Array, ArrayLike, anywhere, divide, promoting, pytree


@pytree
class Rows:
    """Estimated transitions. A pair's mass sums to 1, or to 0 to leave it to the `unseen` rule.

    Attributes:
        probability: The mass on each cell of `counts.layout`. Give none to a cell without a count:
            it may be padding, or in a study an outcome that only the true model knows of.
        uniform: The mass that each pair spreads evenly over all states, if any.
    """

    probability: Float[Array, "R K"]
    uniform: Float[Array, "S A"] | None = None


# Takes counts and the discount. The counts arrive as floats, with censored steps already shared
# over the successors that their pair shows.
Estimator = Callable[[Counts, Float[Array, ""]], Rows]


@promoting
def sample_mean(counts: Counts, discount: Float[Array, ""]) -> Rows:
    """Estimate each outcome by its share of the pair's steps that show one.

    This is the maximum-likelihood fit when the discount is known.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> jo.estimate(counts, 1.0, estimator=jo.estimators.sample_mean).to_dense()[0].tolist()
    [[0.0, 1.0]]
    """
    return Rows(divide(counts.cells.count, counts.layout.per_cell(counts.outcomes)))


@promoting
def projected(counts: Counts, discount: Float[Array, ""]) -> Rows:
    """Take the row nearest in L2 to the frequencies that stops with probability 1 - discount.

    With f the share of a pair's steps in each cell, discount x T = max(f - theta, 0), where theta
    makes the row sum to 1. If too many steps stopped, theta is negative and every state gains.
    It is meant for data whose episodes the discount really stops, as sampled ones do.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.chain(3), [1, 1, 1], 100)
    >>> model = jo.estimate(counts, 0.9, estimator=jo.estimators.projected)
    >>> print(f"{model.to_dense()[0, 1].sum():.3f}")
    1.000
    """
    layout, count = counts.layout, counts.cells.count
    mass = discount * (counts.outcomes + counts.stopped.count)

    def level(kept: Bool[Array, "R K"], count: Array, mass: Array) -> Float[Array, "S A"]:
        surplus = jnp.maximum(layout.per_pair(count * kept) - mass, 0)
        return divide(surplus, layout.per_pair(kept.astype(count.dtype)))

    # Michelot's (1986) method: drop the cells below the level until none is.
    def drop(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        cells, total = jax.lax.stop_gradient((count, mass))
        kept = carry[0] & (cells >= layout.per_cell(level(carry[0], cells, total)))
        return kept, anywhere(kept != carry[0])

    kept, _ = jax.lax.while_loop(lambda carry: carry[1], drop, (count > 0, jnp.array(True)))
    excess = count - layout.per_cell(level(kept, count, mass))
    cells = jnp.where(kept & (excess > 0), excess, 0)
    missing = jnp.maximum(mass - counts.outcomes, 0)
    total = layout.per_pair(cells) + missing
    return Rows(divide(cells, layout.per_cell(total)), divide(missing, total))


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


def _root(n: Real[Array, "S A"]) -> Float[Array, "S A"]:
    return jnp.where(n > 0, jnp.sqrt(jnp.where(n > 0, n, 1)), 0)


def _smoothed(counts: Counts, extra: Float[Array, "S A"]) -> Rows:
    total = counts.outcomes + extra
    return Rows(divide(counts.cells.count, counts.layout.per_cell(total)), divide(extra, total))


def name_of(estimator: Callable[..., object]) -> str:
    """Return the name by which results show an estimator."""
    return getattr(getattr(estimator, "func", estimator), "__name__", "estimator")
