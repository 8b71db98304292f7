"""What a transition estimator returns, and the simplest one."""

from collections.abc import Callable

from jaxtyping import Float

from jaxoff.data.arrays import Array, divide, promoting, pytree
from jaxoff.data.counts import Counts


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
