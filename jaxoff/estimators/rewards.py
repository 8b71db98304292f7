"""Known rewards that depend on a step's outcome, and what an estimated model then pays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.counts import Counts
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, divide, lookup, pytree, scatter


@pytree
class OutcomeRewards:
    """The reward of every (state, action, successor, termination), without any probability.

    It is a sparse [S, A, S] table. An estimate may give a pair an outcome that it cannot really
    have, which then pays what entering that successor usually does.

    Attributes:
        arrival: What entering each state usually pays, without and with termination.
        link: The (state, termination, successor) that pay otherwise, as increasing flat indices.
        extra: How much more each action is paid on them.
        noisy: Whether some outcomes differ in their reward alone.
    """

    arrival: Float[Array, "2 S"]
    link: Int[Array, " L"]
    extra: Float[Array, "L A"]
    noisy: bool = jax.tree.static()


Table = OutcomeRewards | Float[Array, "S A S"]


def depends_on_outcome(mdp: MDP) -> bool:
    """Tell whether the outcomes of some pair of a concrete model pay differently."""
    mdp = mdp.unshared()
    if mdp.cell_reward is None:
        return False
    paid, layout = np.where(mdp.probability > 0, mdp.cell_reward, -np.inf), mdp.layout
    return bool(((paid < layout.per_cell(layout.per_pair(paid, "max"))) & (paid > -np.inf)).any())


def outcome_rewards(mdp: MDP) -> OutcomeRewards:
    """Read a concrete model's rewards."""
    mdp = mdp.unshared()
    layout, (size, actions), kept = mdp.layout, mdp.available.shape, mdp.probability > 0
    paid = (layout.per_cell(mdp.pair_reward) + mdp.cell_reward)[kept]
    successor = layout.next_state[kept]
    # Entering a terminal state ends the episode, whether or not an estimate marks it so.
    final = mdp.terminal[successor]
    entry = (layout.terminated[kept] | final) * size + successor
    going_on, ending = arrival = _midrange(paid, entry, 2 * size).reshape(2, size)
    usual = 0 if np.isnan(going_on).all() else np.nanmin(going_on) / 2 + np.nanmax(going_on) / 2
    going_on[mdp.terminal] = ending[mdp.terminal]
    arrival = np.nan_to_num(arrival, nan=usual)
    extra = paid - arrival.ravel()[entry]
    if not extra.any():
        return OutcomeRewards(arrival, np.zeros(0, np.int64), np.zeros((0, actions)), False)

    # Only those links are listed on which some action's outcome is paid otherwise.
    pair, entry = layout.cell_pair[kept], np.append(entry, successor[final])
    pair, extra = np.append(pair, pair[final]), np.append(extra, extra[final])
    links = pair // actions * np.int64(2 * size) + entry
    link = np.unique(links[extra != 0])
    listed = np.isin(links, link)
    place = np.searchsorted(link, links[listed]) * actions + pair[listed] % actions
    table = np.nan_to_num(_midrange(extra[listed], place, len(link) * actions))
    noisy = bool((table[place] != extra[listed]).any())
    return OutcomeRewards(arrival, link, table.reshape(-1, actions), noisy)


def _midrange(x: Float[np.ndarray, " E"], group: Int[np.ndarray, " E"], size: int) -> np.ndarray:
    """Return the middle of each group's values, which says nothing of their probabilities."""
    some = scatter(np.full(size, np.nan), group, x, "set")
    others = np.flatnonzero(x != some[group])
    low, high = (scatter(some, group[others], x[others], end) for end in ("min", "max"))
    return low / 2 + high / 2


def paying(mdp: MDP, counts: Counts, table: Table) -> MDP:
    """Make an estimate pay each outcome its reward. Mass that a pair borrows pays its mean."""
    layout, actions = mdp.layout, mdp.num_actions
    state, action = jnp.divmod(layout.pair[:, None], actions)
    # The rules that stay in a state add a column. It pays as staying does, even if it then ends.
    added = (0, 0), (0, layout.terminated.shape[1] - counts.cells.count.shape[1])
    ends = jnp.pad(counts.layout.terminated, added)
    cell_reward = _reward(table, state, action, layout.next_state, ends)
    if isinstance(table, OutcomeRewards) and table.noisy:
        # Outcomes that differ in reward alone share a cell, whose steps show how often each came.
        count, total = jnp.pad(counts.cells.count, added), jnp.pad(counts.cells.sum, added)
        cell_reward = jnp.where(count > 0, divide(total, count), cell_reward)
    borrowed = jnp.zeros_like(mdp.pair_reward)
    if mdp.pooled is not None:
        borrowed += _pooled_means(mdp, table)
    if mdp.background is not None:
        shared = mdp.background
        for index, (law, ends) in enumerate(
            zip(shared.probability, shared.terminated, strict=True)
        ):
            borrowed += shared.weight[..., index] * _mean_under(table, law, ends)
    pair_reward = borrowed
    if not isinstance(table, OutcomeRewards):
        # At discount 0 every sampled step is stopped. Its reward is then all that it shows.
        hidden = (mdp.discount == 0) & (counts.outcomes == 0) & (counts.stopped.count > 0)
        pair_reward = jnp.where(hidden, counts.stopped.mean, borrowed)
        cell_reward = jnp.where(layout.per_cell(hidden), 0, cell_reward)
    return dataclasses.replace(mdp, pair_reward=pair_reward, cell_reward=cell_reward)


def _reward(table: Table, state: Array, action: Array, successor: Array, ends: Array) -> Array:
    """Look up the rewards of outcomes whose parts broadcast."""
    if not isinstance(table, OutcomeRewards):
        return table[state, action, successor]
    entry = ends * table.arrival.shape[1] + successor
    usual = lookup(table.arrival.ravel(), entry)
    if not len(table.link):
        return usual
    link = state.astype(table.link.dtype) * table.arrival.size + entry
    place = jnp.minimum(jnp.searchsorted(table.link, link), len(table.link) - 1)
    return usual + jnp.where(lookup(table.link, place) == link, table.extra[place, action], 0)


def _pooled_means(mdp: MDP, table: Table) -> Float[Array, "S A"]:
    """Return what each pair earns on the mass that it takes from its state's pooled row."""
    layout, pooled = mdp.layout, mdp.pooled
    assert pooled is not None
    state, ends = layout.pair // mdp.num_actions, layout.terminated[..., None]
    outcomes = state[:, None, None], jnp.arange(mdp.num_actions)[None, None]
    paid = pooled.probability[..., None] * _reward(
        table, *outcomes, layout.next_state[..., None], ends
    )
    nothing = jnp.zeros((mdp.num_states, paid.shape[2]), paid.dtype)
    going_on, ending = (scatter(nothing, state, (paid * x).sum(axis=1)) for x in (~ends, ends))
    return pooled.going_on * going_on + pooled.ending * ending


def _mean_under(table: Table, law: Float[Array, " S"], ends: Bool[Array, ""]) -> Array:
    """Return each pair's mean reward if its successor is drawn from `law`."""
    if not isinstance(table, OutcomeRewards):
        return jnp.matmul(table, law, precision="highest")
    entries = jnp.stack([law * ~ends, law * ends])
    state, entry = jnp.divmod(table.link, entries.size)
    usual = jnp.full((len(law), table.extra.shape[1]), (entries * table.arrival).sum())
    return scatter(usual, state, lookup(entries.ravel(), entry)[:, None] * table.extra)
