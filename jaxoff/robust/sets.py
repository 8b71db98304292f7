"""What the robust solver needs to know about a set of models."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, cast, pytree
from jaxoff.data.mdp import MDP

Memory = Any  # Whatever pytree a set wants to keep from one backup to the next.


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

        Termination breaks this, and so do limits that bind. Where it holds, the solver is faster.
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
        eps = jnp.finfo(self.discount.dtype).eps
        steps = 1 / jnp.maximum(1 - self.discount - 4 * eps, 0)
        steps = steps if horizon is None else jnp.minimum(steps, horizon * (1 + 4 * eps))
        low, high = (jnp.where(x == 0, 0, steps) * x for x in self.reward_range())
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
