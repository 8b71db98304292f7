"""Importance sampling over states instead of trajectories."""

import jax.numpy as jnp

from jaxoff.data.arrays import Array, ArrayLike, divide, kernel, promoting
from jaxoff.data.tally import find_cells, recount
from jaxoff.estimators.model import estimate
from jaxoff.importance.estimate import Estimate, checked, linearised
from jaxoff.importance.weights import Weights, read_initial
from jaxoff.solvers.evaluation import value


@promoting
def marginalized(weights: Weights, *, initial: ArrayLike = None) -> Estimate:
    """Weigh each reward by its own step's ratio and by the target's occupancy of its state.

    The occupancy solves the flow equation of the chain whose row s is the ratio-weighted mean of
    the transitions logged from s: a stationary, self-normalised form of Xie, Ma and Wang (2019).
    No product of ratios appears, and cut-off episodes lose nothing. It is biased and consistent,
    and differs from the model-based estimate by keeping the noise in how often each action was
    logged. A state without weight takes the whole dataset's row.

    Args:
        weights: The weighed episodes.
        initial: The [S] start probabilities or the start state, if known.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.marginalized(weights).value)
    1.0
    """
    cause = "the weighted transitions have no value: they never end, or the target took no step"
    return checked(lambda w: _marginalized(*read_initial(w, initial)), cause, weights)


@kernel()
def _marginalized(weights: Weights, initial: Array | None) -> Estimate:
    cells, ratio = find_cells(weights.episodes), jnp.exp(weights.log_ratio)

    def statistic(episode_weight: Array) -> Array:
        counts = recount(weights.episodes, *cells, episode_weight, ratio)
        total = counts.visits.sum(axis=1, keepdims=True)
        policy = jnp.where(total > 0, divide(counts.visits, total), weights.target)
        model = estimate(counts, weights.discount, initial=initial)
        return jnp.where(total.any(), value(model, policy, horizon=weights.horizon), jnp.nan)

    return linearised(weights, statistic)
