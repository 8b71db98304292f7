"""What counts say about each pair besides its mean: how often it was tried, and how noisy it is."""

import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.arrays import Array, divide, lookup
from jaxoff.data.counts import Counts, Tally


def sample_sizes(counts: Counts, discount: Array) -> Float[Array, "S A"]:
    """Count each pair's steps that show r + discount * v(s'). At discount 0, all of them do."""
    return jnp.where(discount > 0, counts.outcomes, counts.visits)


def sample_variances(
    counts: Counts, discount: Array, values: Float[Array, " S"], *, known_reward: bool
) -> Float[Array, "S A"]:
    """Return the variance of r + discount * v(s') over those steps. Known rewards add none."""
    layout, cells, steps = counts.layout, counts.cells, sample_sizes(counts, discount)
    paid, within = _moments(cells, known_reward)
    mean = paid + jnp.where(layout.terminated, 0, discount * lookup(values, layout.next_state))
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
    mean = divide(tally.sum, tally.count)
    # Large rewards cancel badly, so the spread within a bin is also bounded by its extremes.
    width = jnp.where(tally.count > 0, tally.maximum - tally.minimum, 0)
    return mean, jnp.clip(divide(tally.sum_of_squares, tally.count) - mean**2, 0, width**2 / 4)
