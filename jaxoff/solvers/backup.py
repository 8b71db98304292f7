"""Expectations over each pair's outcomes, including its pooled and background mass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float, Real

from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, anywhere, lookup

_SHORT, _MANY = 8, 2048


def on_device(mdp: MDP) -> MDP:
    """Convert a model to one float dtype, and keep XLA from constant-folding its arrays."""
    dtype = jax.dtypes.canonicalize_dtype(mdp.probability.dtype)
    # A traced discount may have been replaced by one above 1, which flags the model.
    mdp = dataclasses.replace(mdp, discount=jnp.where(mdp.discount <= 1, mdp.discount, jnp.nan))
    mdp = jax.tree.map(lambda x: jnp.asarray(x, dtype if x.dtype.kind == "f" else None), mdp)
    return jax.lax.optimization_barrier(mdp)


def ending_probability(mdp: MDP) -> Float[Array, "S A"]:
    """Return the probability that each pair's transition terminates."""
    ends, law = mdp.layout.terminated, mdp.probability
    total = mdp.layout.per_pair(row_sums(lambda k: jnp.where(ends[:, k], law[:, k], 0), law.shape))
    if mdp.pooled is not None:
        total += mdp.pooled.ending
    if mdp.background is not None:
        shared = mdp.background
        total += jnp.where(shared.terminated[None, None], shared.weight, 0).sum(axis=2)
    return total


def expectation(
    mdp: MDP,
    at_cells: Float[Array, "R K"] | Callable[[Any], Array],
    at_background: Callable[[Array], Array],
) -> Float[Array, "S A"]:
    """Average a quantity over each pair's outcomes, counting terminating outcomes as 0.

    `at_cells` gives the quantity at each cell. It may be a function of a column index or slice, so
    that the whole array is never stored. `at_background` maps the [B, S] background distributions
    to the quantity's means under them, with shape [S, B] or [1, B].
    """
    layout = mdp.layout

    def mean(law: Float[Array, "R K"]) -> Float[Array, "S A"]:
        def term(k: Any) -> Array:
            later = at_cells(k) if callable(at_cells) else at_cells[:, k]
            return law[:, k] * jnp.where(layout.terminated[:, k], 0, later)

        return layout.per_pair(row_sums(term, law.shape))

    total = mean(mdp.probability)
    if mdp.pooled is not None:
        total += mdp.pooled.going_on * mean(mdp.pooled.probability).sum(axis=1, keepdims=True)
    if mdp.background is not None:
        shared = mdp.background
        means = jnp.where(shared.terminated[None], 0, at_background(shared.probability))
        total += (shared.weight * means[:, None]).sum(axis=2)
    return total


def is_unrolled(shape: tuple[int, ...]) -> bool:
    """Tell whether the rows of an array are so short and so many as to reduce column by column."""
    return shape[1] <= _SHORT and shape[0] * shape[1] >= _MANY


def row_sums(term: Callable[[Any], Array], shape: tuple[int, ...]) -> Float[Array, "R 1"]:
    """Sum `term(columns)` over each row. XLA fuses an unrolled sum with its gathers."""
    if not is_unrolled(shape):
        return term(slice(None)).sum(axis=1, keepdims=True)
    return functools.reduce(jnp.add, map(term, range(shape[1])))[:, None]


def row_maxima(x: Real[Array, "R K"]) -> Real[Array, " R"]:
    """Return each row's maximum."""
    if not is_unrolled(x.shape):
        return x.max(axis=1)
    return functools.reduce(jnp.maximum, (x[:, k] for k in range(x.shape[1])))


def stored(function: Callable[[Array], Array], x: Array) -> Array:
    """Return `function(x)`, computed once and kept in memory. If x starts with NaN, it is junk.

    XLA would repeat its gathers inside every later use, but does not fuse across a branch.
    """
    result = jax.eval_shape(function, x)
    if result.size < _MANY:
        return function(x)
    sound = anywhere(~jnp.isnan(jax.lax.stop_gradient(x[(0,) * x.ndim])))
    junk = jnp.nan if result.dtype.kind == "f" else 0
    return jax.lax.cond(sound, function, lambda _: jnp.full(result.shape, junk, result.dtype), x)


def next_values(mdp: MDP, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """Return E[v(s') | s, a], where nothing follows a termination."""
    layout = mdp.layout

    def at_cells(columns: Any) -> Array:
        return lookup(values, layout.next_state[:, columns])

    return expectation(mdp, at_cells, lambda laws: (laws * values[None]).sum(axis=1)[None])


def lookahead(mdp: MDP, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """Back up one step: q(s, a) = r(s, a) + discount * E[v(s') | s, a]."""
    return mdp.reward + mdp.discount * next_values(mdp, values)
