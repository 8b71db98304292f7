"""The part that sets share if they keep to given outcomes, each with its own reward."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxoff.data import checks
from jaxoff.data.layout import Layout, first_alike, pack, successor_values
from jaxoff.data.mdp import MDP, check_like
from jaxoff.robust.sets import Around
from jaxoff.runtime import (
    Array,
    ArrayLike,
    Reduction,
    cast,
    fetched,
    lookup,
    namespace,
    possible,
    pytree,
    scatter,
)
from jaxoff.solvers.backup import is_unrolled, stored

_COMBINE: dict[str, Any] = {"add": jnp.add, "min": jnp.minimum, "max": jnp.maximum}


@pytree
class OnSupport(Around):
    """A set whose models differ from its centre only in the probabilities of some cells."""

    @property
    def support(self) -> Bool[Array, "R K"]:
        """The cells that may have mass."""
        return self.mdp.probability > 0

    def cost(self, values: Float[Array, " S"], sign: int) -> Float[Array, "R K"]:
        """Return what each cell adds to its pair's reward, signed so that less is more extreme."""
        cost = successor_values(self.mdp.layout, sign * self.discount * values)
        return cost if self.mdp.cell_reward is None else cost + sign * self.mdp.cell_reward

    def cost_columns(self, values: Float[Array, " S"], sign: int) -> Float[Array, "K R"]:
        """Return the `cost` for `Columns`."""
        return stored(lambda x: self.cost(x, sign).T, values)

    def reward_range(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        mdp, reward = self.mdp, self.mdp.pair_reward * self.available
        if mdp.cell_reward is not None:
            reward = (mdp.layout.per_cell(reward) + mdp.cell_reward) * self.support
        return jnp.minimum(reward.min(), 0), jnp.maximum(reward.max(), 0)

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        # The terms of a backup can add up to twice its size, and a pair's rewards can cancel.
        extra = 0 if self.mdp.cell_reward is None else jnp.abs(self.mdp.cell_reward).max()
        return 2 * super().rounding(size + extra)

    def may_terminate(self) -> Bool[Array, ""]:
        return (self.mdp.layout.terminated & self.support).any()


class Columns(NamedTuple):
    """A layout for [K, R] arrays, whose long last axis lets a CPU vectorise."""

    layout: Layout

    def per_pair(self, x: Shaped[Array, "K R"], reduction: Reduction = "add") -> Array:
        """Reduce over each pair's cells, to shape [S, A]."""
        if is_unrolled(x.shape[::-1]):
            rows = functools.reduce(_COMBINE[reduction], list(x))
        else:
            rows = _COMBINE[reduction].reduce(x, axis=0)
        return self.layout.per_pair(rows[:, None], reduction)

    def per_cell(self, x: Shaped[Array, "S A"]) -> Shaped[Array, "1 R"]:
        """Give each cell its pair's entry."""
        return self.layout.per_cell(x).T


def widened(mdp: MDP, support: ArrayLike | MDP) -> tuple[MDP, Bool[Array, "R K"], Bool[Array, ""]]:
    """Add cells without mass for the `support`'s other outcomes; also mark all the cells in use."""
    theirs, ours, available = _outcomes_of(mdp, support), _outcomes(mdp), mdp.available
    xp, count = namespace(theirs, ours), len(theirs[0])
    columns = [xp.append(x, y) for x, y in zip(theirs, ours, strict=True)]
    pair, next_state, ended, reward, probability = columns
    # A mask names successors, whether or not the transition to them terminates.
    first = first_alike(pair, next_state, ended & isinstance(support, MDP), available)
    inside = (first[count:] < count) | (ours[0] == available.size)
    outside = scatter(xp.zeros(available.size + 1, np.int32), ours[0], ~inside)[:-1]
    message = "state {0}, action {1} has an outcome that is not in the support"
    valid = checks.require(outside.reshape(available.shape) == 0, message)
    known = scatter(xp.zeros(len(pair), bool), first[count:], True, "set")
    own = np.arange(len(pair)) >= count
    new = ~lookup(known, first) & lookup(xp.append(available, False), pair)
    packing = pack(xp.where(own | new, pair, available.size), next_state, ended, available)
    dtype = mdp.probability.dtype
    cells, rewards = (packing.place(cast(x, dtype)) for x in (probability * own, reward))
    wide = MDP(packing.layout, cells, 0 * mdp.pair_reward, rewards, mdp.initial, mdp.discount)
    return wide, packing.place(xp.ones(len(pair), np.int32)) > 0, valid


def _outcomes(mdp: MDP) -> list[Array]:
    """List each outcome's pair (S x A if it is impossible), successor, end, reward and mass."""
    xp, layout, mass = namespace(mdp), mdp.layout, mdp.probability
    reward = layout.per_cell(mdp.pair_reward) + (
        0 * mass if mdp.cell_reward is None else mdp.cell_reward
    )
    pair = xp.where(mass > 0, layout.cell_pair, mdp.available.size)
    return [x.ravel() for x in (pair, layout.next_state, layout.terminated, reward, mass)]


def _outcomes_of(mdp: MDP, support: ArrayLike | MDP) -> list[Array]:
    if isinstance(support, MDP):
        check_like("support", support, mdp.available.shape)
        return _outcomes(fetched(support).unshared())
    mask = checks.mask("support", support, (*mdp.available.shape, mdp.num_states))
    pair, next_state = np.divmod(kept := possible(mask), mdp.num_states)
    reward = lookup(mdp.reward.ravel(), pair)
    pair = namespace(mask).where(lookup(mask.ravel(), kept), pair, mdp.available.size)
    return [pair, next_state, lookup(mdp.terminal, next_state), reward, 0 * reward]
