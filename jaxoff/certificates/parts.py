"""Runs the parts of a certificate on checked inputs, and shares the risk between them.

The *risk* is the allowed probability of failure, 1 - confidence. The *pilot* is a random share of
the episodes that chooses the joint part's bets, which are then placed on the *rest*.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxoff.certificates.betting_bound import betting_gaps, refuted, weighed
from jaxoff.certificates.joint_bound import choose_stakes, joint_gap
from jaxoff.certificates.outcomes import SIDES, Atoms, both_sides
from jaxoff.certificates.pairwise_bound import TOLERANCE, Box, pairwise_box
from jaxoff.certificates.question import Question
from jaxoff.data.counts import Counts
from jaxoff.data.digests import fingerprint
from jaxoff.data.episodes import Episodes
from jaxoff.data.tally import count_cells, recount
from jaxoff.importance.weights import Weights
from jaxoff.runtime import Array, cast, concrete, kernel, namespace, scatter

PILOT_SHARE = 0.15
# Beside the joint part, the pairwise part gets this share of the risk that betting leaves.
BOX_SHARE = 0.2
MAX_ITERATIONS = 10_000
Parts = dict[str, Float[Array, " 2"]]


def betting_share(num_episodes: int) -> float:
    """Return the share of the risk that betting gets. It helps most on small logs."""
    return 0.5 if num_episodes < 5000 else 0.1


def pairwise_part(counts: Counts, question: Question, max_iterations: int) -> Parts:
    """Spend all the question's risk on the pairwise certificate."""
    return _pairwise(both_sides(counts, question), question, max_iterations)


def joint_parts(
    counts: tuple[Counts, Counts, Counts],
    question: Question,
    share: Array,
    capacity: int | None,
    max_iterations: int,
) -> Parts:
    """Run the pairwise and the joint certificate on all the data, its pilot and its rest."""
    whole, pilot, rest = (both_sides(part, question, capacity) for part in counts)
    growth = cast((1 - share) / share, question.risk.dtype)
    return _joint(whole, pilot.scaled(growth), rest, question, growth, max_iterations)


def betting_part(episodes: Episodes, question: Question, discount_stops: bool) -> Parts:
    """Spend all the risk on betting. If the log refutes its probabilities, nothing is gained."""
    if concrete(episodes) and not (episodes.capacity and (episodes.initial_state >= 0).any()):
        return {"betting": question.interval(0 * question.limits)}
    weights = weighed(episodes, question, discount_stops)
    return _betting(weights, question, refuted(episodes, question.policy))


def all_parts(
    key: PRNGKeyArray,
    episodes: Episodes,
    question: Question,
    bets: bool,
    discount_stops: bool,
    capacity: int | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[Parts, Bool[Array, ""]]:
    """Run every part that applies to independent episodes; also tell whether their counts fit."""
    parts, share = {}, betting_share(episodes.num_episodes) * bets
    if bets:
        parts = betting_part(episodes, _with_share(question, share), discount_stops)
    question, (counts, cell) = _with_share(question, 1 - share), count_cells(episodes, capacity)
    if question.horizon is not None:
        return parts | pairwise_part(counts, question, max_iterations), counts.valid
    chosen = draw_pilot(key, episodes)
    pilot, rest = (recount(episodes, counts.layout, cell, mask) for mask in (chosen, ~chosen))
    parts |= joint_parts((counts, pilot, rest), question, PILOT_SHARE, capacity, max_iterations)
    return parts, counts.valid


def draw_pilot(key: PRNGKeyArray, episodes: Episodes) -> Bool[Array, " N"]:
    """Choose the pilot episodes at random, from the key and the log's content but not its order."""
    order, digest = fingerprint(episodes)
    key = jax.random.fold_in(jax.random.fold_in(key, digest[0]), digest[1])
    tosses = jax.random.bits(key, order.shape, np.uint32) < np.uint32(PILOT_SHARE * 2**32)
    return scatter(np.zeros(order.shape, bool), order, tosses, "set")


def pairs_charged(num_pairs: int) -> float:
    """Return the size of a union bound that holds even if the log decided which pairs to list."""
    return 5.5 * max(num_pairs, 1) ** 1.25


def intersect(parts: Parts, valid: Bool[Array, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the intersection of the parts' intervals, or NaN if traced inputs were invalid."""
    xp = namespace(parts, valid)
    ends = xp.where(valid, xp.stack(list(parts.values())), np.nan)
    return ends[:, 0].max(), ends[:, 1].min()


def _with_share(question: Question, share: float) -> Question:
    return dataclasses.replace(question, risk=question.risk * share)


@kernel()
def _pairwise(atoms: Atoms, question: Question, max_iterations: Array) -> Parts:
    box = pairwise_box(atoms, question, question.risk, TOLERANCE, max_iterations)
    return {"pairwise": question.interval(box.start)}


@kernel()
def _joint(
    whole: Atoms, pilot: Atoms, rest: Atoms, question: Question, growth: Array, limit: Array
) -> Parts:
    box, foreseen = _boxes(whole, pilot, question, limit)
    risk = question.risk * (1 - BOX_SHARE) / 2

    @functools.partial(jax.vmap, in_axes=(SIDES, SIDES, 0, 0))
    def one_side(pilot: Atoms, rest: Atoms, box: tuple[Box, Box], foreseen: tuple) -> Array:
        stakes = choose_stakes(pilot, growth, foreseen[0], foreseen[1], risk, limit)
        return joint_gap(rest, stakes, *box, risk, limit)

    gaps = one_side(pilot, rest, (box, box.opposite()), (foreseen, foreseen.opposite()))
    gaps = jnp.where(jnp.isfinite(gaps), gaps, 0)
    return {"pairwise": question.interval(box.start), "joint": question.interval(gaps)}


def _boxes(whole: Atoms, pilot: Atoms, question: Question, limit: Array) -> tuple[Box, Box]:
    """Bound the values from all the data, and predict those bounds from the pilot alone."""
    room = max(len(whole.pair), len(pilot.pair))
    stacked = jax.tree.map(lambda *x: jnp.stack(x), whole.padded(room), pilot.padded(room))
    risk = question.risk * BOX_SHARE
    tolerances = TOLERANCE * jnp.array([1, 30], risk.dtype)
    # The stated number of pairs may carry information about the rest, so the pilot counts its own.
    seen = (pilot.per_pair(pilot.count[0]) > 0).sum().astype(risk.dtype)

    def box(inputs: tuple[Atoms, Array, Array]) -> Box:
        atoms, tolerance, num_pairs = inputs
        asked = dataclasses.replace(question, num_pairs=num_pairs)
        return pairwise_box(atoms, asked, risk, tolerance, limit)

    boxes = jax.lax.map(box, (stacked, tolerances, jnp.stack([question.num_pairs, seen])))
    return Box(*(x[0] for x in boxes)), Box(*(x[1] for x in boxes))


@kernel()
def _betting(weights: Weights, question: Question, void: Bool[Array, ""]) -> Parts:
    gaps = betting_gaps(weights, question, question.risk)
    return {"betting": question.interval(gaps * (~void).astype(gaps.dtype))}
