"""The Bellman system of a linear model, and its adjoint.

A state has K basis functions, and each action has its own coefficients for them, D = A x K in all.
With phi the basis of a logged pair, and phi' that of its successor under the policy,

    (sum phi phi + ridge) theta = sum phi (r + discount * phi' theta).

The value is the mean of phi' theta over the starts. The adjoint system gives each step its weight.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxoff.runtime import Array, concrete, namespace, pytree
from jaxoff.solvers.linear import dense


class Pairs(NamedTuple):
    """States by their basis functions, each with a weight on every action."""

    basis: Float[Array, "T K"]
    actions: Float[Array, "T A"]

    def total(self) -> Float[Array, " D"]:
        """Return the sum of phi."""
        return product(self.actions.T, self.basis).ravel()

    def at(self, coefficients: Float[Array, "H D"]) -> Float[Array, "T H"]:
        """Return phi times each vector of coefficients."""
        shape = len(self.basis), len(coefficients), self.actions.shape[1]
        by_action = product(self.basis, coefficients.reshape(-1, self.basis.shape[1]).T)
        return (by_action.reshape(shape) * self.actions[:, None]).sum(axis=2)

    def cross(self, other: "Pairs") -> Float[Array, "D D"]:
        """Return the sum of phi times the `other`'s phi."""
        actions, size = self.actions.shape[1], self.basis.shape[1]
        if not concrete(self, other):
            ours, theirs = (x.actions[:, :, None] * x.basis[:, None] for x in (self, other))
            return product(ours.reshape(len(ours), -1).T, theirs.reshape(len(ours), -1))
        # A step takes one action, and a policy often does, so most products would be of zeros.
        total = np.zeros((actions, size, actions, size), self.basis.dtype)
        for a, b in np.argwhere((self.actions != 0).T @ (other.actions != 0)):
            rows = np.flatnonzero(weight := self.actions[:, a] * other.actions[:, b])
            total[a, :, b] = (self.basis[rows] * weight[rows, None]).T @ other.basis[rows]
        return total.reshape(actions * size, -1)


def product(x: Array, y: Array) -> Array:
    """Multiply matrices, at full precision on any device."""
    return x @ y if concrete(x, y) else jnp.matmul(x, y, precision="highest")


@pytree
class Moments:
    """All that the estimate needs of a log and one policy. Those of two logs add up.

    Attributes:
        gram: The sum of phi phi.
        onward: The sum of phi phi', where phi' is 0 after a termination.
        reward: The sum of phi r.
        start: The sum of phi' at the starts, each weighted by its share.
    """

    gram: Float[Array, "D D"]
    onward: Float[Array, "D D"]
    reward: Float[Array, " D"]
    start: Float[Array, " D"]


@pytree
class Solution:
    """The coefficients of each of H steps. Without a horizon, one set serves all steps.

    Attributes:
        value: The estimate, with the first-order bias of the ridge taken off.
        values: Those of the action values, theta.
        later: Those of the action values one step on.
        weights: Those of the logged steps' weights, alpha.
    """

    value: Float[Array, ""]
    values: Float[Array, "H D"]
    later: Float[Array, "H D"]
    weights: Float[Array, "H D"]

    def errors(
        self, taken: Pairs, following: Pairs, reward: Float[Array, " T"], discount: Array
    ) -> Float[Array, "T H"]:
        """Return each step's r + discount * v(s') - q(s, a)."""
        return reward[:, None] + discount * following.at(self.later) - taken.at(self.values)


def solve(
    moments: Moments, ridge: Float[Array, "D D"], discount: Array, horizon: int | None
) -> Solution:
    """Solve the system and its adjoint. The value is NaN if either has no solution."""
    xp, onward = namespace(moments, ridge, discount), discount * moments.onward
    matrix = moments.gram + ridge - (onward if horizon is None else 0)
    forward, backward = _inverse(matrix, xp)
    if horizon is None:
        later = values = forward(moments.reward)[None]
        weights, inflow = backward(moments.start)[None], moments.start[None]
    else:
        values = _iterated(
            lambda x: forward(moments.reward + product(onward, x)), 0 * moments.reward, horizon, xp
        )[::-1]
        later = xp.concatenate([values[1:], 0 * values[:1]])
        first = backward(moments.start)
        weights = _iterated(lambda x: backward(product(x, onward)), first, horizon, xp)
        weights = xp.concatenate([first[None], weights[:-1]])
        inflow = xp.concatenate([moments.start[None], product(weights[:-1], onward)])
    # Each step's weight times its error sums to this, which is 0 without a ridge.
    value = product(moments.start, values[0]) + (product(weights, ridge) * values).sum()
    paid = moments.reward + (0 if horizon is None else product(onward, later[0]))
    solved = _close(product(weights, matrix), inflow) & _close(product(matrix, values[0]), paid)
    return Solution(xp.where(solved, value, np.nan), values, later, weights)


def _close(found: Array, wanted: Array) -> Array:
    return abs(found - wanted).max() <= np.finfo(found.dtype).eps ** 0.3 * abs(wanted).max()


def _inverse(matrix: Float[Array, "D D"], xp: object) -> tuple[Callable, Callable]:
    """Return the solves of matrix @ x = b and of x @ matrix = b."""
    if xp is np:
        from scipy.linalg import get_lapack_funcs

        factorise, substitute = get_lapack_funcs(("getrf", "getrs"), (matrix,))
        lu, pivots, _ = factorise(matrix.T)
        return (
            lambda b: substitute(lu, pivots, b, trans=1)[0],
            lambda b: substitute(lu, pivots, b)[0],
        )
    factors = dense.factorise(lambda x: x, jax.lax.stop_gradient(jnp.asarray(matrix)))

    def plain(_: Callable, b: Array) -> Array:
        return dense.solve(factors, b)

    def transposed(_: Callable, b: Array) -> Array:
        return dense.solve_transposed(factors, b)

    implicit = jax.lax.custom_linear_solve
    return (
        lambda b: implicit(functools.partial(product, matrix), b, plain, transposed),
        lambda b: implicit(functools.partial(product, matrix.T), b, transposed, plain),
    )


def _iterated(
    step: Callable[[Array], Array], x: Float[Array, " D"], times: int, xp: object
) -> Float[Array, "H D"]:
    if xp is np:
        return np.stack([x := step(x) for _ in range(times)])
    return jax.lax.scan(lambda x, _: (y := step(x), y), x, length=times)[1]
