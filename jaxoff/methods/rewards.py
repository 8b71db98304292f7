"""What the methods of a study are told of the rewards."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.mdp import MDP
from jaxoff.estimators.rewards import OutcomeRewards, outcome_rewards
from jaxoff.runtime import Array, concrete, lookup, scatter

# Nothing; each pair's mean; what entering each state pays; or what each outcome pays.
Told = Literal["nothing", "pair", "arrival", "outcome"]
Known = tuple[Float[Array, "S A"] | None, OutcomeRewards | None]


def known_rewards(mdp: MDP, told: Told) -> tuple[Known, Bool[Array, ""]]:
    """Return the mean rewards or those of the outcomes, and whether that form suits the model.

    The form sets shapes, so for a traced model the caller has to choose it.
    """
    if told == "nothing":
        return (None, None), np.True_
    if told == "pair":
        return (mdp.reward, None), np.True_ if concrete(mdp) else ~varies_by_outcome(mdp)
    if concrete(mdp):
        return (None, outcome_rewards(mdp)), np.True_
    table, exact = _traced_table(mdp.unshared(), told == "outcome")
    return (None, table), exact


def varies_by_outcome(mdp: MDP) -> Bool[Array, ""]:
    """Tell whether the outcomes of some pair pay differently, in a model that may be traced."""
    mdp = mdp.unshared()
    if mdp.cell_reward is None:
        return np.False_
    kept, layout = mdp.probability > 0, mdp.layout
    top = layout.per_pair(jnp.where(kept, mdp.cell_reward, -jnp.inf), "max")
    return (kept & (mdp.cell_reward < layout.per_cell(top))).any()


def _traced_table(mdp: MDP, linked: bool) -> tuple[OutcomeRewards, Bool[Array, ""]]:
    """Do what `outcome_rewards` does in fixed shapes: with room for every link, or for none."""
    layout, (size, actions), kept = mdp.layout, mdp.available.shape, mdp.probability > 0
    paid = layout.per_cell(mdp.pair_reward) + mdp.cell_reward
    final = lookup(mdp.terminal, layout.next_state)
    entry = (layout.terminated | final) * size + layout.next_state
    arrival, entered = (x.reshape(2, size) for x in _midrange(paid, entry, kept, 2 * size))
    usual = _midrange(arrival[0], np.zeros(size, np.int32), entered[0], 1)[0]
    arrival = jnp.where(entered, arrival, usual[None])
    arrival = jnp.where(mdp.terminal[None], arrival[1:], arrival)
    extra = jnp.where(kept, paid - lookup(arrival.ravel(), entry), 0)
    if not linked:
        none = np.zeros(0, np.int32), np.zeros((0, actions), paid.dtype)
        return OutcomeRewards(arrival, *none, False), (extra == 0).all()

    # A terminal state is listed both with and without termination.
    entries = jnp.stack([entry, jnp.where(final, layout.next_state, entry)])
    state, action = jnp.divmod(jnp.asarray(layout.cell_pair, int)[None], actions)
    links, most = state * 2 * size + entries, 2 * size**2
    link = jnp.unique(links, size=min(links.size, most), fill_value=most - 1)
    place = jnp.searchsorted(link, links) * actions + action
    table, _ = _midrange(jnp.stack([extra] * 2), place, jnp.stack([kept] * 2), link.size * actions)
    return OutcomeRewards(arrival, link, table.reshape(-1, actions), True), np.True_


def _midrange(
    x: Float[Array, "*shape"], group: Int[Array, "*shape"], kept: Bool[Array, "*shape"], size: int
) -> tuple[Float[Array, " G"], Bool[Array, " G"]]:
    """Return the middle of each group's kept values, or 0, and whether it has any."""
    none = jnp.full(size, np.inf, x.dtype)
    low = scatter(none, group, jnp.where(kept, x, np.inf), "min")
    high = scatter(-none, group, jnp.where(kept, x, -np.inf), "max")
    return jnp.where(low <= high, low / 2 + high / 2, 0), low <= high
