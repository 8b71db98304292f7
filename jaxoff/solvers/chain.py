"""The Markov chain that a policy induces in a model, and products with its transition matrix."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.checks import as_probabilities
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, anywhere, lookup, pytree, scatter
from jaxoff.solvers.backup import ending_probability, row_maxima, row_sums

# Limits on a solve's residual, in units of the solution's rounding error. A solver aims for ENOUGH,
# and settles for ACCEPTABLE if its progress stalls.
ENOUGH, ACCEPTABLE = 8, 256
_HUGE = 2**18


@pytree
class Chain:
    """A chain's undiscounted transition matrix P, without terminations, and its mean rewards.

    `flow` holds the probability of moving to each `next_state`. Each state owns an equal block of
    the leading rows, and `spill` gives the state of each later row. `jump @ background` is the
    low-rank part of P that states share.
    """

    next_state: Int[Array, "R K"]
    flow: Float[Array, "R K"]
    spill: Int[Array, " X"]
    jump: Float[Array, "S B"]
    background: Float[Array, "B S"]
    reward: Float[Array, " S"]
    # Whether the episode can end at this step; always so below discount 1.
    may_end: Bool[Array, " S"]
    discount: Float[Array, ""]


def induce(mdp: MDP, policy: Float[Array, "S A"] | Int[Array, " S"]) -> Chain:
    """Return the chain of a checked policy."""
    layout, dtype = mdp.layout, mdp.probability.dtype
    weight = as_probabilities(policy, mdp.num_actions, dtype) * mdp.available
    if policy.ndim == 1 and mdp.pooled is None:
        next_state, flow = _chosen_cells(mdp, policy, weight)
    else:
        next_state, flow = layout.next_state, layout.per_cell(weight) * mdp.probability
        if mdp.pooled is not None:
            borrowed = (weight * mdp.pooled.going_on).sum(axis=1, keepdims=True)
            flow += layout.per_cell(borrowed) * mdp.pooled.probability
        flow = jnp.where(layout.terminated, 0, flow)
    jump, laws = jnp.zeros((mdp.num_states, 0), dtype), jnp.zeros((0, mdp.num_states), dtype)
    if mdp.background is not None:
        jump = (weight[..., None] * mdp.background.weight).sum(axis=1)
        laws = jnp.where(mdp.background.terminated[:, None], 0, mdp.background.probability)
    may_end = _may_end(*jax.lax.stop_gradient((mdp, weight)))
    paid = weight * mdp.reward
    reward = row_sums(lambda k: paid[:, k], paid.shape)[:, 0]
    spill = layout.spill // mdp.num_actions
    return Chain(next_state, flow, spill, jump, laws, reward, may_end, mdp.discount)


def _chosen_cells(
    mdp: MDP, actions: Int[Array, " S"], weight: Float[Array, "S A"]
) -> tuple[Int[Array, "R K"], Float[Array, "R K"]]:
    """Return the successors and probabilities of each state's chosen row and all spill rows."""
    layout = mdp.layout
    chosen = jnp.arange(mdp.num_states, dtype=np.int32) * mdp.num_actions + actions
    spills = jnp.arange(weight.size, len(mdp.probability), dtype=np.int32)
    cells = layout.next_state, layout.terminated, mdp.probability
    next_state, ended, flow = (lookup(x, jnp.concatenate([chosen, spills])) for x in cells)
    idle = jnp.concatenate([mdp.terminal, lookup(weight.ravel(), layout.spill) == 0])
    void = ended | idle[:, None]
    # The branch also keeps the mask out of the gather, which it would slow threefold.
    return next_state, jax.lax.cond(anywhere(void), lambda: jnp.where(void, 0, flow), lambda: flow)


def _may_end(mdp: MDP, weight: Float[Array, "S A"]) -> Bool[Array, " S"]:
    stops = jnp.broadcast_to(~(mdp.discount >= 1), (mdp.num_states,))

    def terminates() -> Bool[Array, " S"]:
        return stops | mdp.terminal | ((weight * ending_probability(mdp)).sum(axis=1) > 0)

    return jax.lax.cond(anywhere(mdp.discount >= 1), terminates, lambda: stops)


def row_states(chain: Chain) -> Int[Array, "R 1"]:
    """Return the state that each row of cells leaves."""
    head = len(chain.flow) - len(chain.spill)
    blocks = jnp.arange(head, dtype=np.int32) // (head // len(chain.reward))
    return jnp.concatenate([blocks, chain.spill])[:, None]


def _per_state(chain: Chain, term: Callable[[tuple], Array]) -> Float[Array, " S"]:
    """Sum `term((rows, columns))` over each state's cells."""
    (size, width), spilled = chain.flow.shape, len(chain.spill)
    head = row_sums(lambda k: term((slice(size - spilled), k)), (size - spilled, width))
    blocks = head.reshape(len(chain.reward), -1)
    total = row_sums(lambda k: blocks[:, k], blocks.shape)[:, 0]
    if spilled:
        rest = row_sums(lambda k: term((slice(-spilled, None), k)), (spilled, width))
        total = scatter(total, chain.spill, rest[:, 0])
    return total


def staying(chain: Chain) -> Float[Array, " S"]:
    """Return the diagonal of P, without its shared part."""
    return _per_state(
        chain, jnp.where(chain.next_state == row_states(chain), chain.flow, 0).__getitem__
    )


def pull(chain: Chain, values: Float[Array, " S"]) -> Float[Array, " S"]:
    """Return P v."""
    total = _per_state(chain, lambda at: chain.flow[at] * lookup(values, chain.next_state[at]))
    if len(chain.background):
        total += (chain.jump * (chain.background * values[None]).sum(axis=1)[None]).sum(axis=1)
    return total


def highest_next(chain: Chain, labels: Int[Array, " S"]) -> Int[Array, " S"]:
    """Return the highest label among each state and its possible successors."""
    size, head, least = len(labels), len(chain.flow) - len(chain.spill), np.iinfo(labels.dtype).min
    rows = row_maxima(jnp.where(chain.flow > 0, lookup(labels, chain.next_state), least))
    found = jnp.maximum(labels, rows[:head].reshape(size, -1).max(axis=1))
    if len(chain.spill):
        found = scatter(found, chain.spill, rows[head:], "max")
    for jump, law in _shared(chain):
        shared = jnp.where(law > 0, labels, least).max()
        found = jnp.where(jump > 0, jnp.maximum(found, shared), found)
    return found


def push(chain: Chain, mass: Float[Array, " S"]) -> Float[Array, " S"]:
    """Return the transpose of P times `mass`."""
    size, head = len(mass), len(chain.flow) - len(chain.spill)
    next_state, flow = (x[:head].reshape(size, -1) for x in (chain.next_state, chain.flow))

    def part(first: int, last: int) -> Array:
        sent = flow[first:last] * mass[first:last, None]
        return scatter(jnp.zeros_like(mass), next_state[first:last], sent)

    if flow.size >= _HUGE:
        # A scatter uses one CPU core, but XLA runs branches side by side if it cannot foresee them.
        broken = jnp.isnan(jax.lax.stop_gradient(mass[0]))
        total = sum(
            jax.lax.cond(anywhere(~broken), functools.partial(part, a, b), lambda: mass)
            for a, b in ((0, size // 2), (size // 2, size))
        )
    else:
        total = part(0, size)
    if len(chain.spill):
        sent = chain.flow[head:] * lookup(mass, chain.spill)[:, None]
        total = scatter(total, chain.next_state[head:], sent)
    if len(chain.background):
        total += (chain.background * (chain.jump * mass[:, None]).sum(axis=0)[:, None]).sum(axis=0)
    return total


def repeated(move: Callable[[Chain, Array], Array], chain: Chain) -> Callable[[Array], Array]:
    """Prepare `pull` or `push` to be applied many times.

    A model estimated from few steps keeps each step in a spill row, and its leading rows only hold
    self-loops. These are then folded into one row for each state.
    """
    size, (rows, width) = len(chain.reward), chain.flow.shape
    head = rows - len(chain.spill)
    if width > 2 or head in (size, rows):
        return functools.partial(move, chain)
    own = jnp.broadcast_to(jnp.arange(size, dtype=np.int32)[:, None], (size, width))
    stays = chain.flow[:head].reshape(size, -1, width).sum(axis=1)
    folded = dataclasses.replace(
        chain,
        next_state=jnp.concatenate([own, chain.next_state[head:]]),
        flow=jnp.concatenate([stays, chain.flow[head:]]),
    )
    leaves = anywhere((chain.next_state != row_states(chain))[:head])
    return lambda x: jax.lax.cond(leaves, lambda: move(chain, x), lambda: move(folded, x))


def matrix(chain: Chain, then: Callable[[Array], Array] = lambda x: x) -> Float[Array, "S S"]:
    """Return P as a dense matrix. The elementwise function `then` is applied in the same pass."""
    size, (rows, width) = len(chain.reward), chain.flow.shape

    def finished(own: Float[Array, "S S"]) -> Float[Array, "S S"]:
        return then(sum((jump[:, None] * law[None] for jump, law in _shared(chain)), start=own))

    def scattered() -> Float[Array, "S S"]:
        index = row_states(chain) * size + chain.next_state
        flat = scatter(jnp.zeros(size**2, chain.flow.dtype), index, chain.flow)
        return finished(flat.reshape(size, size))

    def in_order() -> Float[Array, "S S"]:
        return finished(chain.flow.reshape(size, rows // size, size).sum(axis=1))

    if width != size or len(chain.spill):
        return scattered()
    return jax.lax.cond(anywhere(_shuffled(chain.next_state)), scattered, in_order)


def _shuffled(next_state: Int[Array, "R S"]) -> Bool[Array, ""]:
    """Tell whether any row does not list the states in order.

    This finds a minimum and a maximum together, since XLA vectorises that and not `any`.
    """
    shift = next_state - jnp.arange(next_state.shape[1], dtype=next_state.dtype)[None]
    zero = np.zeros((), shift.dtype)
    low, high = jax.lax.reduce(
        (shift, shift),
        (zero, zero),
        lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])),
        (0, 1),
    )
    return low < high


def _shared(chain: Chain) -> list[tuple[Array, Array]]:
    return list(zip(chain.jump.T, chain.background, strict=True))
