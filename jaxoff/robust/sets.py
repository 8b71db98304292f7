"""The interface between the robust solver and a set of models, and the code that sets share."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, anywhere, cast, fetched, namespace, possible, pytree
from jaxoff.solvers.horizon import range_of_returns

Memory = Any  # Whatever pytree a set wants to keep from one backup to the next.
MAX_SHARED_CELLS = 2**25
_NARROW = 16  # Up to this width, trying every level beats searching for the best.


class UncertaintySet(abc.ABC):
    """A set of models in which each pair's outcomes vary independently of the others'.

    A subclass is a registered dataclass. The solver puts all its floats in the width of
    `discount`. The argument `sign` is a Python integer: 1 for the worst case, -1 for the best.

    Attributes:
        available: The actions of each state. A state with none is worth 0.
        discount: From 0 to 1, or NaN to flag invalid traced data.
    """

    available: Bool[Array, "S A"]
    discount: Float[Array, ""]

    @abc.abstractmethod
    def backup(
        self, values: Float[Array, " S"], memory: Memory, sign: int
    ) -> tuple[Float[Array, "S A"], Memory]:
        """Return each pair's least or greatest mean of reward + discount x values(next state).

        The exact result must be monotone in `values`. An inexact one that errs outwards keeps
        the solver's bounds valid, though not its `error_bound`.
        """

    @abc.abstractmethod
    def from_start(self, values: Float[Array, " S"], sign: int) -> Float[Array, ""]:
        """Return the least or greatest mean of `values` over the first state."""

    @abc.abstractmethod
    def limits(self, horizon: int | None) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return a range that holds every value of up to `horizon` steps."""

    @abc.abstractmethod
    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        """Bound the rounding error of `backup` for values of at most this magnitude."""

    def first_memory(self, sign: int) -> Memory:
        """Return the memory that the first backup gets."""
        return None

    def leaks(self) -> Bool[Array, ""]:
        """Return False only if adding c to all values always adds discount x c to the backup.

        That property fails if episodes can terminate, or if `limits` can cut a value off. Where it
        holds, the solver is faster.
        """
        return np.True_


@pytree
class Around(UncertaintySet):
    """The part that all sets around a given model share."""

    mdp: MDP
    value_range: Float[Array, " 2"] | None

    @property
    def available(self) -> Bool[Array, "S A"]:
        return self.mdp.available

    @property
    def discount(self) -> Float[Array, ""]:
        return cast(self.mdp.discount, self.mdp.probability.dtype)

    @abc.abstractmethod
    def reward_range(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return a range that holds 0 and every mean reward."""

    @abc.abstractmethod
    def may_terminate(self) -> Bool[Array, ""]:
        """Tell whether any model of the set has a transition that terminates."""

    def from_start(self, values: Float[Array, " S"], sign: int) -> Float[Array, ""]:
        terms = self.mdp.initial * values
        rounding = (terms != 0).sum() * jnp.finfo(terms.dtype).eps / 2 * jnp.abs(terms).sum()
        return terms.sum() - sign * jax.lax.stop_gradient(rounding)

    def limits(self, horizon: int | None) -> tuple[Float[Array, ""], Float[Array, ""]]:
        # The solver cuts values off at these limits, which would also cut off their derivative.
        # So the limits leave room for a backup's rounding, and ignore the discount in a horizon.
        rewards, eps = jnp.stack(self.reward_range()), jnp.finfo(self.discount.dtype).eps
        low, high = range_of_returns(rewards, self.discount + 3 * eps)
        if horizon is not None:
            total = range_of_returns(rewards * (1 + 4 * eps), jnp.ones_like(low), horizon)
            low, high = jnp.maximum(low, total[0]), jnp.minimum(high, total[1])
        if self.value_range is None:
            return low, high
        return jnp.maximum(low, self.value_range[0]), jnp.minimum(high, self.value_range[1])

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        layout, (low, high) = self.mdp.layout, self.reward_range()
        rows = layout.per_pair(jnp.ones((len(layout.next_state), 1), size.dtype)).max()
        terms = layout.next_state.shape[1] + rows + 6
        return terms * jnp.finfo(size.dtype).eps * (size + jnp.maximum(-low, high))

    def leaks(self) -> Bool[Array, ""]:
        return self.may_terminate() | self.mdp.terminal.any() | (self.value_range is not None)


def read_value_range(x: ArrayLike) -> tuple[Float[Array, " 2"] | None, Bool[Array, ""]]:
    """Check a stated range of values, if there is one."""
    return (None, np.True_) if x is None else checks.number_range("value_range", x)


def read_radius(
    radius: ArrayLike, mdp: MDP, most: ArrayLike
) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    """Check one radius or each pair's, and cap it at `most`, which already allows every row."""
    radius, xp = checks.numeric("radius", radius, (), mdp.available.shape), namespace(radius, most)
    message = checks.entry("radius", radius) + " is {value}; expected at least 0"
    valid = checks.require(radius >= 0, message, radius)
    return xp.broadcast_to(cast(xp.minimum(radius, most), np.float64), mdp.available.shape), valid


def written_out(mdp: MDP) -> MDP:
    """Return `mdp.unshared()`, unless that is too large."""
    mdp = fetched(mdp)
    if mdp.background is not None:
        cells = len(possible(mdp.background.weight > 0)) * mdp.num_states
        if cells > MAX_SHARED_CELLS:
            raise ValueError(
                f"this estimate spreads mass over all states, which takes {cells:,} cells, and the "
                f"limit is {MAX_SHARED_CELLS:,}; use confidence_set, or the sample mean with "
                'unseen="self_loop"'
            )
    return mdp.unshared()


def flagged(mdp: MDP, valid: Bool[Array, ""]) -> MDP:
    """Give a model a NaN discount unless the set's inputs were `valid`."""
    return dataclasses.replace(
        mdp, discount=namespace(mdp, valid).where(valid, mdp.discount, np.nan)
    )


def nothing_filled(layout: Layout) -> Bool[Array, "R K"] | None:
    """Return the `filled` argument for the first call of `cheapest`."""
    narrow = layout.next_state.shape[1] <= _NARROW and not layout.spill.size
    return None if narrow else jnp.zeros(layout.next_state.shape, bool)


def cheapest(
    layout: Layout,
    cost: Float[Array, "R K"],
    capacity: Float[Array, "R K"],
    mass: Float[Array, "S A"],
    filled: Bool[Array, "R K"] | None,
) -> tuple[Float[Array, "S A"], Bool[Array, "R K"] | None]:
    """Spread each pair's `mass` over its cells at the least total cost, within their capacities.

    Return that cost, and the cells used, from which the next call starts its search.

    By duality, the minimum of sum(w x cost) over 0 <= w <= capacity with sum(w) = mass is the
    maximum of mass x t - sum(capacity x max(t - cost, 0)) over levels t, and one of the costs
    attains it. Any other level gives less, so a poor level widens a bound and never breaks it.
    """
    if filled is None:
        totals = layout.per_cell(mass) * cost
        for k in range(cost.shape[1]):
            totals -= capacity[:, k, None] * jnp.maximum(cost - cost[:, k, None], 0)
        # An empty cell can tie for the best level, and would then spoil the derivative.
        best = layout.per_pair(jnp.where(capacity > 0, totals, -jnp.inf), "max")
        return jnp.where(best == -jnp.inf, 0, best), None
    fixed = jax.lax.stop_gradient((cost, capacity, mass))
    filled = fixed[0] <= layout.per_cell(_best_level(layout, *fixed, filled))
    level = layout.per_pair(jnp.where(filled, cost, -jnp.inf), "max")
    saved = layout.per_pair(capacity * jnp.where(filled, layout.per_cell(level) - cost, 0))
    return mass * level - saved, filled


def _best_level(layout: Layout, cost: Array, capacity: Array, mass: Array, filled: Array) -> Array:
    """Bisect for the cost at which the mass runs out, keeping both ends on costs that occur."""

    def dearest(cells: Array) -> Array:
        return layout.per_pair(jnp.where(cells, cost, -jnp.inf), "max")

    def narrow(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, probe = carry
        within = cost <= layout.per_cell(probe)
        below, above = dearest(within), layout.per_pair(jnp.where(within, jnp.inf, cost), "min")
        enough = layout.per_pair(capacity * within) >= mass
        needed = layout.per_pair(capacity * (cost < layout.per_cell(below))) < mass
        high = jnp.where(enough, below, high)
        low = jnp.where(enough, jnp.where(needed, below, low), jnp.minimum(above, high))
        middle = low / 2 + high / 2
        return low, high, jnp.where((middle >= low) & (middle < high), middle, low)

    low = layout.per_pair(cost, "min")
    high = jnp.where(mass > 0, jnp.maximum(dearest(capacity > 0), low), low)
    start = low, high, jnp.clip(dearest(filled), low, high)
    return jax.lax.while_loop(lambda carry: anywhere(carry[0] < carry[1]), narrow, start)[0]
