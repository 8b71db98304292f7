"""The backup of distribution functions on a grid, for `distribution.py`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP, Background
from jaxoff.runtime import Array, cast, concrete, fetched, lookup, namespace, possible, scatter
from jaxoff.solvers.backup import stored

_UNROLLED = 8  # Wider rows are summed in a loop, so that memory does not grow with their width.


class Moves(NamedTuple):
    """A policy's outcomes, in rows. Unlike a `Chain`, it keeps each one's reward.

    Attributes:
        state: The state that each row leaves.
        action: The action that it takes there.
        successor: A state, or S + b for one drawn from background law b.
        flow: The probability of each outcome in its state.
        ended: Whether it terminates.
        reward: What it pays. There is a single column if each row's outcomes pay alike.
        laws: The background laws.
    """

    state: Int[Array, " R"]
    action: Int[Array, " R"]
    successor: Int[Array, "R K"]
    flow: Float[Array, "R K"]
    ended: Bool[Array, "R K"]
    reward: Float[Array, "R J"]
    laws: Float[Array, "B S"]


def policy_moves(mdp: MDP, policy: Float[Array, "S A"]) -> Moves:
    """List the outcomes of a checked policy. If it is concrete, unused actions are left out."""
    mdp = fetched(mdp)
    shared, mdp = mdp.background, dataclasses.replace(mdp, background=None).unshared()
    layout, dtype = mdp.layout, mdp.probability.dtype
    cells: list[Array] = [layout.next_state, mdp.probability, layout.terminated, mdp.cell_reward]
    successor, law, ended, extra = cells if shared is None else _with_jumps(cells, shared, layout)
    # A terminal state's first cell stands for ending at once, with nothing paid.
    idle = mdp.terminal[:, None] & (np.arange(mdp.num_actions) == 0)[None]
    stops = layout.per_cell(idle) & (np.arange(len(law)) < idle.size)[:, None]
    stops = stops & (np.arange(law.shape[1]) == 0)[None]
    reward = layout.per_cell(mdp.pair_reward) + (0 if extra is None else extra)
    reward = cast(_narrowed(reward * layout.per_cell(mdp.available), law), dtype)
    flow = cast(layout.per_cell(policy) * law + stops, dtype)
    rows = *divmod(layout.pair, mdp.num_actions), successor, flow, ended | stops, reward
    used = possible(layout.per_cell((policy > 0) | idle))
    laws = np.zeros((0, mdp.num_states)) if shared is None else shared.probability
    kept = (x if len(used) == len(x) else lookup(x, used) for x in rows)
    return Moves._make([*kept, cast(laws, dtype)])


def _with_jumps(cells: list[Array], shared: Background, layout: Layout) -> list[Array]:
    """Add a column for each background law to the successors, chances, ends and extra rewards."""
    xp, count = namespace(cells, shared), len(shared.terminated)
    jumps = xp.pad(shared.weight.reshape(-1, count), ((0, len(layout.spill)), (0, 0)))
    more = layout.num_states + np.arange(count, dtype=np.int32), jumps, shared.terminated, 0 * jumps
    return [
        None if x is None else xp.hstack([x, xp.broadcast_to(y, jumps.shape)])
        for x, y in zip(cells, more, strict=True)
    ]


def reweighted(moves: Moves, factor: Float[Array, "S A"]) -> Moves:
    """Multiply each action's probability by a factor."""
    return moves._replace(flow=moves.flow * factor[moves.state, moves.action][:, None])


def _narrowed(reward: Float[Array, "R J"], flow: Float[Array, "R K"]) -> Float[Array, "R L"]:
    """Keep one column of rewards if that is enough, which saves interpolating for each outcome."""
    if not concrete(reward, flow):
        return reward
    most = np.where(flow > 0, reward, reward.min()).max(axis=1, keepdims=True)
    return most if ((reward == most) | (flow == 0)).all() else reward


def extremes(
    moves: Moves, discount: Array, start: Float[Array, " S"], live: Bool[Array, " S"], steps: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Return each state's least and greatest return of `steps` steps, followed by `start`.

    Also return the extremes over the `live` states and over all smaller numbers of steps.
    """

    def highest(sign: Array) -> tuple[Array, Array]:
        def back_up(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            best, record = carry
            shared = jnp.where(moves.laws > 0, best[None], -jnp.inf).max(axis=1)
            later = lookup(jnp.append(best, shared), moves.successor)
            paid = sign * moves.reward + jnp.where(moves.ended, 0, discount * later)
            rows = jnp.where(moves.flow > 0, paid, -jnp.inf).max(axis=1)
            best = scatter(jnp.full_like(best, -jnp.inf), moves.state, rows, "max")
            return best, jnp.maximum(record, jnp.where(live, best, -jnp.inf).max())

        first = sign * start, jnp.where(live, sign * start, -jnp.inf).max()
        best, record = jax.lax.fori_loop(0, steps, back_up, first)
        return sign * best, sign * record

    ends, records = jax.vmap(highest)(jnp.array([-1, 1], start.dtype))
    return (ends[0], ends[1]), (records[0], records[1])


class Grid(NamedTuple):
    """The atoms (first + i) x spacing. If it is `exact`, every possible return is one of them."""

    first: Float[Array, ""]
    spacing: Float[Array, ""]
    exact: Bool[Array, ""]

    @staticmethod
    def over(
        low: Array, high: Array, size: int, moves: Moves, live: Array, discount: Array
    ) -> "Grid":
        """Cover a range. At discount 1, prefer a spacing that divides every reward."""
        info = jnp.finfo(low.dtype)
        finest = jnp.maximum(16 * info.eps * jnp.maximum(-low, high), info.tiny / info.eps)
        needed = jnp.maximum((high - low) / (size - 2), finest)
        units = jnp.asarray(10.0 ** -np.arange(5), low.dtype)
        spacings = jnp.ldexp(units, jnp.frexp(needed / units)[1])
        paid = jnp.where((moves.flow > 0) & lookup(live, moves.state)[:, None], moves.reward, 0)

        def divides(spacing: Array) -> Array:
            ratio = paid / spacing
            return (jnp.abs(ratio - ratio.round()) <= 2 * info.eps * jnp.abs(ratio)).all()

        exact = jax.vmap(divides)(spacings) & (discount >= 1)
        spacing = jnp.where(exact.any(), spacings[exact.argmax()], needed)
        return Grid(jnp.floor(low / spacing), spacing, exact.any())


def point_mass(place: Float[Array, " R"], grid: Grid, size: int) -> Float[Array, "R N"]:
    """Return the distribution functions of sure returns, given in units of the spacing."""
    return jnp.clip((grid.first + 1 - place)[:, None] + jnp.arange(size)[None], 0, 1)


def backup(moves: Moves, discount: Array, grid: Grid, size: int) -> Callable[[Array], Array]:
    """Return the map from the states' distribution functions to those of one more step."""
    shift = moves.reward / grid.spacing
    shift += jax.lax.stop_gradient(jnp.where(grid.exact, shift.round() - shift, 0))
    ended, stretch = moves.ended | (discount == 0), 1 / jnp.where(discount > 0, discount, 1)
    ending, going_on = jnp.where(ended, moves.flow, 0), jnp.where(ended, 0, moves.flow)
    rows, states = len(moves.state), moves.laws.shape[1]
    # Where the lowest edge of each outcome falls in its successor's padded distribution function.
    origin = (grid.first + 0.5 - shift) * stretch - grid.first + 0.5

    def read(table: Float[Array, "M N+1"], row: Array, origin: Array) -> Float[Array, "R N"]:
        place = jnp.clip(origin[:, None] + stretch * jnp.arange(size)[None], 0, size)
        left = jnp.minimum(place.astype(jnp.int32), size - 1)
        index = row[:, None] * (size + 1) + left
        lower, upper = (lookup(table.ravel(), index + k) for k in (0, 1))
        return lower + (place - left) * (upper - lower)

    def summed(term: Callable[[Array], Array], weight: Array) -> Array:
        def add(total: Array, k: Array) -> tuple[Array, None]:
            return total + weight[:, k, None] * term(k), None

        if (width := weight.shape[1]) <= _UNROLLED:
            return sum(weight[:, k, None] * term(k) for k in range(width))
        return jax.lax.scan(add, jnp.zeros_like(term(0)), jnp.arange(width))[0]

    def per_state(x: Float[Array, "R N"]) -> Float[Array, "S N"]:
        return scatter(jnp.zeros((states, size), x.dtype), moves.state, x)

    if shift.shape[1] == 1:
        ending = ending.sum(axis=1, keepdims=True)
    final = per_state(summed(lambda k: point_mass(shift[:, k], grid, size), ending))

    def padded(below: Float[Array, "S N"]) -> Float[Array, "M N+1"]:
        shared = jnp.dot(moves.laws, below, precision="highest")
        return jnp.pad(jnp.vstack([below, shared]), ((0, 0), (1, 0)))

    def mix(table: Float[Array, "M N+1"]) -> Float[Array, "R N+1"]:
        return summed(lambda k: lookup(table, moves.successor[:, k]), going_on)

    def step(below: Float[Array, "S N"]) -> Float[Array, "S N"]:
        table = stored(padded, below)
        if shift.shape[1] == 1:
            mixed = stored(mix, table)
            later = read(mixed, jnp.arange(rows, dtype=jnp.int32), origin[:, 0])
        else:
            later = summed(lambda k: read(table, moves.successor[:, k], origin[:, k]), going_on)
        # The last atom takes whatever lies beyond the grid.
        return jnp.where(jnp.arange(size)[None] == size - 1, 1, final + per_state(later))

    return step
