"""The estimator that Karabag and Topcu define."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.arrays import Array, anywhere, divide, promoting
from jaxoff.data.counts import Counts
from jaxoff.estimators.rows import Rows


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
