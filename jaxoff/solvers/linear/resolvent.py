"""Solves a chain's Bellman system, and differentiates the equation instead of the solver."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Bool, Float

from jaxoff.runtime import Array, anywhere, promoting
from jaxoff.runtime.batching import when_batched
from jaxoff.runtime.tuning import tuning
from jaxoff.solvers import host
from jaxoff.solvers.chain import Chain, matrix, pull, push, repeated, staying
from jaxoff.solvers.linear import blocked, dense, krylov, small
from jaxoff.solvers.reachability import surely_ends

# A solve loses about eps x episode length of relative accuracy. Beyond this it is refused.
MAX_ROUNDING = 0.01
_DENSE_PATIENCE = 512  # A dense factorisation costs about this many sparse steps, or more.
_CACHED_CELLS, _LEAST_TILE = 2**14, 8  # Fewer models than that gain nothing from being batched.


class Resolvent(NamedTuple):
    """The inverse G of I - discount x P.

    Attributes:
        apply: Maps rewards b to state values G b.
        apply_transposed: Maps a start distribution to the states' discounted occupancies.
        ends: The states from which episodes end with probability 1. The others are solved as if
            they ended at once.
        trusted: Those of `ends` whose episodes are short enough to solve accurately in the dtype.
    """

    apply: Callable[[Array], Array]
    apply_transposed: Callable[[Array], Array]
    ends: Bool[Array, " S"]
    trusted: Bool[Array, " S"]


def is_direct(num_states: int, num_cells: int) -> bool:
    """Tell whether factorising beats a few hundred sparse products."""
    affordable = num_states**3 <= tuning().flops_per_cell * num_cells
    return num_states <= 200 or (num_states <= 4096 and affordable)


def batch_tile(num_states: int, num_cells: int) -> int:
    """Return how many models of a large batch a CPU should solve together."""
    if _in_blocks(num_states, num_cells):
        return blocked.TILE
    fitting = _CACHED_CELLS // num_cells
    if num_states <= tuning().small_system and fitting >= small.TILE // 16:
        return max(fitting, small.TILE)
    return fitting if fitting >= _LEAST_TILE else 1


def _in_blocks(num_states: int, num_cells: int) -> bool:
    """Tell whether to use block elimination, which repays its compilation only on dense models."""
    middling = tuning().small_system < num_states <= tuning().blocked_system
    return middling and 2 * num_cells >= num_states**2


def resolvent(
    chain: Chain, direct: bool | None = None, *, once: bool = False, slow: bool = False
) -> Resolvent:
    """Prepare to solve with a chain: by LU if it is small or dense, and iteratively otherwise.

    Pass `once` if there will be a single solve: the factors may then not be stored, and the
    residual may be above rounding level. Pass `slow` if the chain is known to mix slowly, to skip
    the iteration and go straight to `eliminated`.
    """
    ends, dtype = surely_ends(chain), chain.flow.dtype
    discount = jnp.where(ends, chain.discount, 0)

    def system(values: Float[Array, " S"]) -> Float[Array, " S"]:
        return values - discount * pull(chain, values)

    if direct is None:
        direct = is_direct(len(ends), chain.flow.size)
    fixed_chain, fixed_discount = jax.lax.stop_gradient((chain, discount))
    unstored = once and _in_blocks(len(ends), chain.flow.size)
    method = _unstored if unstored else _factorised if direct else _slow if slow else _iterative
    forward, backward = method(fixed_chain, fixed_discount)

    def apply(rhs: Float[Array, " S"]) -> Float[Array, " S"]:
        return jax.lax.custom_linear_solve(system, rhs, forward, backward)

    def apply_transposed(rhs: Float[Array, " S"]) -> Float[Array, " S"]:
        def transposed(mass: Array) -> Array:
            return jax.linear_transpose(system, mass)(mass)[0]

        return jax.lax.custom_linear_solve(transposed, rhs, backward, forward)

    def short_enough() -> Bool[Array, " S"]:
        solve = _factorised(fixed_chain, fixed_discount)[0] if unstored else forward
        return is_short(solve(None, jnp.ones(len(ends), dtype), tolerance=0.01))

    doubtful = jnp.finfo(dtype).eps > MAX_ROUNDING * (1 - fixed_chain.discount)
    short = jax.lax.cond(anywhere(doubtful), short_enough, lambda: jnp.ones(len(ends), bool))
    return Resolvent(apply, apply_transposed, ends, ends & (short | ~doubtful))


def is_short(lengths: Float[Array, " S"]) -> Bool[Array, " S"]:
    """Tell from computed episode lengths where a solve in their dtype can be trusted."""
    return (lengths > 0.5) & (lengths * jnp.finfo(lengths.dtype).eps <= MAX_ROUNDING)


def _system_matrix(chain: Chain, discount: Float[Array, " S"]) -> Float[Array, "S S"]:
    return matrix(chain, lambda p: jnp.eye(len(p), dtype=p.dtype) - discount[:, None] * p)


def _factorised(chain: Chain, discount: Float[Array, " S"]) -> tuple[Callable, Callable]:
    method: Any = small if len(discount) <= tuning().small_system else dense
    factors = method.factorise(_system_matrix, chain, discount)
    return (
        lambda _, rhs, tolerance=0: method.solve(factors, rhs),
        lambda _, rhs: method.solve_transposed(factors, rhs),
    )


def _unstored(chain: Chain, discount: Float[Array, " S"]) -> tuple[Callable, Callable]:
    """Keep no factors: solve each single system by LU, and each batch by block elimination."""

    def solver(transposed: bool) -> Callable:
        def alone(parts: tuple[Chain, Array], rhs: Array) -> Array:
            return _factorised(*parts)[transposed](None, rhs)

        def together(parts: tuple[Chain, Array], rhs: Array) -> Array:
            system = _system_matrix(*parts)
            return blocked.solve(system.T if transposed else system, rhs)

        return lambda _, rhs: when_batched(alone, together)((chain, discount), rhs)

    return solver(False), solver(True)


def _slow(chain: Chain, discount: Float[Array, " S"]) -> tuple[Callable, Callable]:
    return (
        lambda _, rhs, tolerance=0: eliminated(chain, discount, rhs, rhs * jnp.nan),
        lambda _, rhs: eliminated(chain, discount, rhs, rhs * jnp.nan, transposed=True),
    )


def _iterative(chain: Chain, discount: Float[Array, " S"]) -> tuple[Callable, Callable]:
    """Iterate while that makes progress. Long and slowly mixing chains are then eliminated."""
    diagonal = jnp.maximum(1 - discount * staying(chain), jnp.finfo(discount.dtype).eps)
    iterate = functools.partial(krylov.solve, diagonal=diagonal, budget=patience(len(discount)))

    def forward(_: object, rhs: Array, tolerance: float = 0) -> Array:
        pulled = repeated(pull, chain)
        found = iterate(
            lambda v: v - discount * pulled(v), rhs, norm=krylov.max_norm, tolerance=tolerance
        )
        return eliminated(chain, discount, rhs, found)

    def backward(_: object, rhs: Array) -> Array:
        pushed = repeated(push, chain)
        found = iterate(lambda mass: mass - pushed(discount * mass), rhs, norm=krylov.sum_norm)
        return eliminated(chain, discount, rhs, found, transposed=True)

    return forward, backward


def patience(num_states: int) -> int:
    """Return how many steps an iterative solve may take before `eliminated` takes over."""
    return _DENSE_PATIENCE if num_states <= host.DEVICE_STATES else tuning().sparse_patience


def eliminated(
    chain: Chain,
    discount: Float[Array, " S"],
    rhs: Float[Array, " S"],
    found: Float[Array, " S"],
    *,
    transposed: bool = False,
) -> Float[Array, " S"]:
    """Return `found`, or if it is NaN, solve by elimination, which works however slow the mixing.

    Of a batch, only the chains that need it are eliminated, and one at a time.
    """
    needed = jnp.isnan(found).any() & jnp.isfinite(rhs + discount).all()
    if len(rhs) > host.DEVICE_STATES:
        solved = host.solve(chain, discount, rhs, needed, transposed=transposed)
        return jnp.where(needed, solved, found)

    @sequential_vmap
    @promoting
    def one(needed: Array, chain: Chain, discount: Array, rhs: Array, found: Array) -> Array:
        def solve() -> Array:
            return _factorised(chain, discount)[transposed](None, rhs)

        return jax.lax.cond(needed, solve, lambda: found)

    return jax.lax.cond(
        anywhere(needed), one, lambda *x: x[-1], needed, chain, discount, rhs, found
    )
