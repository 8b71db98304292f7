"""The joint certificate: bets on all pairs at once, in a box that tightens itself.

Two bets bound the start's gap v, and in a small model two more bound each state's *contrast*, its
gap less v. Each bound needs a *box* around the unknown gaps, and is better the narrower that is.
So the bounds give a new box, and that gives new bounds. This is algebra on fixed events, and costs
no further risk. docs/proofs.md has the argument.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.certificates.outcomes import Atoms
from jaxoff.certificates.pairwise_bound import Box, KLSet, backed_up
from jaxoff.certificates.question import SIGNS
from jaxoff.certificates.stakes import MOST_STATES, Bets, affordable, choose_stakes
from jaxoff.certificates.wealth import Wealth, expand, implied
from jaxoff.runtime import Array, concrete, divide, scatter

# The shares of the risk: for the pairwise box, all the contrasts' bets, and the start's two.
BOX_SHARE, CONTRAST_SHARE, START_SHARE = 0.2, 0.1, 0.7
_SLICES, _ROUNDS, _MOST_TURNS = 16, 2, 12
_PROGRESS = 0.98  # The turns end when one keeps more than this share of the width.


class Evidence(NamedTuple):
    """The events from which everything follows: these sets hold, and no bet passes its limit.

    That is sure only for the states that the target can reach, such as those `reached` in the log.
    """

    sets: KLSet
    bets: Bets
    rate: Float[Array, " Q"]
    wealth: Wealth
    reached: Bool[Array, " S"]


def contrasted(atoms: Atoms) -> Int[Array, " M"]:
    """List the states whose contrasts are to be bounded: all that have steps, or else none."""
    states, size = np.arange(len(atoms.policy), dtype=np.int32), len(atoms.pair)
    if concrete(atoms):
        states = states[atoms.mixed(atoms.per_pair(atoms.count[0])) > 0]
    if not (
        len(states)
        and affordable(len(states), max(size, atoms.policy.size, atoms.settled.shape[1]))
    ):
        return states[:0]
    spare = -len(states) % 8 if concrete(atoms) else 0
    return np.pad(states, (0, spare), "edge")  # Repeats limit recompilation.


def list_bets(atoms: Atoms, states: Int[Array, " M"], risk: Float[Array, ""]) -> Bets:
    """Return the bets on v and these states' contrasts, and then those on their negatives."""
    start = atoms.initial[:, None]
    own = (jnp.arange(len(start))[:, None] == states[None]).astype(start.dtype)
    source = jnp.concatenate([start, own - start], axis=1)
    shares = np.append(START_SHARE, np.full(len(states), CONTRAST_SHARE / MOST_STATES)) / 2
    limit, owner = -jnp.log(risk * shares.astype(risk.dtype)), jnp.append(-1, states)
    return Bets(jnp.concatenate([source, -source], axis=1), jnp.tile(owner, 2), jnp.tile(limit, 2))


def joint_gaps(
    batches: Atoms, shares: Float[Array, " B"], bets: Bets, sets: KLSet, box: Box
) -> Float[Array, " 2"]:
    """Bound v from below on both sides. It fails if the sets do, or if a bet passes its limit."""
    plan = choose_stakes(batches, shares, bets)
    reached = reachable(sets.atoms)
    box = box._replace(states=jnp.maximum(box.states, least_possible(batches, reached)))
    wealth = expand(batches, plan.stakes, plan.guess, ends(box.states))
    return tightened(Evidence(sets, bets, plan.rate, wealth, reached), box)


def reachable(atoms: Atoms) -> Bool[Array, " S"]:
    """Mark the states that the target reaches by outcomes in the log."""
    onward = (atoms.count[0] > 0) & (atoms.carry > 0)

    def widen(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        flow = (onward & _leaving(atoms, carry[0])).astype(atoms.carry.dtype)
        reached = carry[0] | (atoms.arrivals(flow) > 0)
        return reached, (reached != carry[0]).any()

    return jax.lax.while_loop(lambda x: x[1], widen, (atoms.initial > 0, True))[0]


def _leaving(atoms: Atoms, states: Bool[Array, " S"]) -> Bool[Array, " E"]:
    return atoms.per_atom(atoms.demand(states[:, None].astype(atoms.carry.dtype))[:, 0]) > 0


def least_possible(batches: Atoms, reached: Bool[Array, " S"]) -> Float[Array, "2 S"]:
    """Bound the gaps on both sides by what keeps the y of each reached state's step in [0, 1]."""
    counted = (batches.count > 0) & (_leaving(batches, reached) & (batches.carry > 0))[None, None]
    carry, eps = batches.carry[None, None], jnp.finfo(batches.carry.dtype).eps

    def least(base: Array) -> Array:
        return jnp.where(counted, divide(-base - 16 * eps, carry), 0).max(axis=0)

    needed = jnp.maximum(least(batches.base), least(1 - carry - batches.base)[::-1])
    nothing = jnp.zeros((len(batches.policy), 2), needed.dtype)
    return scatter(nothing, batches.next_state, needed.T, "max").T


def ends(gaps: Float[Array, "2 ..."]) -> Float[Array, "2 ..."]:
    """Turn both sides' lower bounds into a lower and an upper bound, or back."""
    return jnp.stack([gaps[0], 1 - gaps[1]])


def tightened(evidence: Evidence, box: Box) -> Float[Array, " 2"]:
    """Return both sides' lower bounds on v, after the bets and the box have tightened each other.

    Contrasts say little about the gaps while v is vague. So each turn cuts the interval for v into
    slices, tightens each on the premise that it holds v, and keeps the hull of those that survive.
    """
    if len(evidence.rate) == 2:
        return _by_bets(evidence, box)[0]
    eps = jnp.finfo(box.start.dtype).eps

    def turn(carry: tuple) -> tuple:
        box, contrasts, _, count = carry
        cuts = jnp.linspace(box.start[0], 1 - box.start[1], _SLICES + 1)
        slices = jnp.stack([cuts[:-1], 1 - cuts[1:]], axis=1) - 2 * eps
        found = jax.vmap(lambda x: _within(evidence, box._replace(start=x), contrasts))(slices)
        hull, contrasts = jax.tree.map(lambda x: x.min(axis=0), found)
        return hull, contrasts, 1 - box.start.sum(), count + 1

    def narrowing(carry: tuple) -> Array:
        box, _, before, count = carry
        width = 1 - box.start.sum()
        return (width > 0) & ((width < _PROGRESS * before) | (count < 2)) & (count < _MOST_TURNS)

    start = box, jnp.full((2, len(evidence.rate) // 2 - 1), -1, box.start.dtype), 1 + eps, 0
    return jax.lax.while_loop(narrowing, turn, start)[0].start


def _within(evidence: Evidence, box: Box, contrasts: Array) -> tuple[Box, Float[Array, "2 M"]]:
    """Tighten a box that may not hold the truth. If it is refuted, every bound becomes 1."""
    states, eps = evidence.bets.owner[1 : contrasts.shape[1] + 1], jnp.finfo(contrasts.dtype).eps

    def tighten(_: Array, carry: tuple) -> tuple:
        box, contrasts, memory = carry
        gaps = scatter(box.states.T, states, (box.start[:, None] + contrasts - 2 * eps).T, "max").T
        box, memory = backed_up(evidence.sets, box._replace(states=gaps), memory)
        start, found = _by_bets(evidence, box)
        return box._replace(start=start), jnp.maximum(contrasts, found), memory

    start = box, contrasts, jnp.full_like(box.pairs, 0.5)
    box, contrasts, _ = jax.lax.fori_loop(0, _ROUNDS, tighten, start)
    empty = (box.start.sum() > 1) | ((box.states.sum(axis=0) > 1) & evidence.reached).any()
    return jax.tree.map(lambda x: jnp.where(empty, 1, x), (box, contrasts))


def _by_bets(evidence: Evidence, box: Box) -> tuple[Float[Array, " 2"], Float[Array, "2 M"]]:
    """Return both sides' lower bounds on v and on the contrasts."""
    atoms, bets, rate = evidence.sets.atoms, evidence.bets, evidence.rate
    known = ends(box.states), ends(box.pairs)
    bound = implied(atoms, evidence.wealth, bets.source * rate[None], bets.limit, *known)
    rounding = ((atoms.initial > 0).sum() + 4) * 2 * jnp.finfo(rate.dtype).eps
    bound = (jnp.where(rate > 0, divide(bound, rate), -1) - rounding).reshape(2, -1)
    start = jnp.maximum(box.start, (atoms.initial[None] * box.states).sum(axis=1) - rounding)
    return jnp.maximum(start, bound[:, 0] + (SIGNS < 0)), bound[:, 1:]
