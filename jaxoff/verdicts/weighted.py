"""The importance-weighted estimates of fitted policies, from the log's own probabilities."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.blocks import Tallied, grown, padded_episodes
from jaxoff.data.episodes import Episodes, cluster_of, pairs
from jaxoff.importance.doubly_robust_estimator import Cells, doubly_robust_on
from jaxoff.importance.estimators import Estimate, average, per_decision
from jaxoff.importance.weights import weigh_checked
from jaxoff.intervals import corrections
from jaxoff.intervals.analysis import Analysis
from jaxoff.intervals.fit import for_each
from jaxoff.runtime import Array, concrete, divide, fetched, kernel, lookup, scatter
from jaxoff.verdicts.checks import with_known_rewards
from jaxoff.verdicts.opinion import Opinion


def weighted_opinions(
    data: Tallied, analysis: Analysis, discount_stops: bool
) -> dict[str, tuple[Opinion, ...]]:
    """Return each policy's "per_decision" and "doubly_robust" estimates, if the log allows them.

    They describe the logged starts only, so there are none if another start is given.
    """
    problem, settings = analysis.problem, analysis.problem.settings
    episodes, cell, layout = with_known_rewards(data.episodes, problem), data.cell, problem.layout
    if episodes.behavior_probability is None or settings.initial is not None:
        return {}
    if concrete(data):
        episodes = padded_episodes(episodes, layout.available)
        cell = grown(cell, episodes.capacity, layout.next_state.size)

    def opinions(policy: tuple[Array, Array]) -> dict[str, Opinion]:
        given = episodes, (layout, cell), *policy, settings.discount
        return fetched(_opinions(*given, discount_stops, settings.horizon))

    found = for_each(
        opinions, [(x.target.policy(problem.counts), x.target.logged) for x in analysis.fits]
    )
    return {name: tuple(x[name] for x in found) for name in ("per_decision", "doubly_robust")}


@kernel("discount_stops", "horizon")
def _opinions(
    episodes: Episodes,
    cells: Cells,
    policy: Float[Array, "S A"],
    logged: Bool[Array, " S"],
    discount: Float[Array, ""],
    discount_stops: bool,
    horizon: int | None,
) -> dict[str, Opinion]:
    # Acting as logged has a ratio of 1, whatever the logger saw.
    assert episodes.behavior_probability is not None
    chosen = lookup(policy.ravel(), pairs(episodes))
    probability = jnp.where(logged[episodes.state], chosen, episodes.behavior_probability)
    weights = weigh_checked(episodes, policy, None, probability, discount, discount_stops, horizon)[
        0
    ]
    cluster, weight = cluster_of(episodes), jnp.exp(weights.log_weight)

    # Each action keeps the mean weight at 1. A sure loss is due to actions that the log lacks.
    lost = average(
        weights, weights.total(jnp.where(weights.step > 0, jnp.roll(weight, 1), 1) - weight)
    )
    sure = jnp.nan_to_num(lost.value - corrections.normal_quantile(0.95) * lost.stderr)
    beyond = (weights.cut_off + jnp.maximum(sure, 0)).astype(weight.dtype)

    def opinion(found: Estimate) -> Opinion:
        sums = scatter(jnp.zeros_like(found.terms), cluster, found.terms - found.value)
        scale = divide(
            jnp.sqrt(corrections.bessel((cluster.max() + 1).astype(sums.dtype))), len(sums)
        )
        value = jnp.where(jnp.isfinite((sums**2).sum()), found.value, np.nan)
        return Opinion(value, sums * scale, beyond, weights.effective_size)

    return {
        "per_decision": opinion(per_decision(weights)),
        "doubly_robust": opinion(doubly_robust_on(weights, cells, logged)),
    }
