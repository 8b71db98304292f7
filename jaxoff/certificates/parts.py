"""Runs the parts of a certificate on checked inputs, and shares the risk between them.

The *risk* is the allowed probability of failure, 1 - confidence. Given two questions that differ
only in their policies, each part certifies the first one's value less the second's.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxoff.certificates import batches, joint_bound
from jaxoff.certificates.batches import Batches, Schedule
from jaxoff.certificates.betting_bound import betting_gaps, refuted, weighed
from jaxoff.certificates.coupling import coupled, difference_of
from jaxoff.certificates.outcomes import Atoms, both_sides, compacted
from jaxoff.certificates.pairwise_bound import kl_sets, pairwise_box
from jaxoff.certificates.question import SIGNS, Question
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.data.tally import count_cells
from jaxoff.importance.weights import Weights
from jaxoff.runtime import Array, cast, concrete, fetched, kernel, namespace

MAX_ITERATIONS = 10_000
LEAST_PAIRWISE_SHARE = 0.1  # No rule below gives the pairwise part less of the risk.
_MOST_OUTCOMES = 2**20  # Each is stored once for every batch, so more would take gigabytes.
Parts = dict[str, Float[Array, " 2"]]
Questions = tuple[Question, ...]


class Effort(NamedTuple):
    """Room for this many outcomes, as in `jo.count`, and the most backups of the pairwise part."""

    capacity: int | None = None
    max_iterations: int = MAX_ITERATIONS


def betting_share(num_episodes: int) -> float:
    """Return the share of the risk that betting gets. It helps most on small logs."""
    return 0.5 if num_episodes < 5000 else 0.1


def pairwise_part(counts: Counts, questions: Questions, effort: Effort) -> Parts:
    """Spend all the risk on the pairwise certificate."""
    if len(questions) == 2 and questions[0].horizon is not None:
        return _apart(lambda x: pairwise_part(counts, (x,), effort), questions)
    (atoms,) = compacted(_atoms(counts, questions, effort.capacity))
    return _pairwise(atoms, _asked(questions), effort.max_iterations)


def joint_parts(
    counts: Counts, dealt: Batches, questions: Questions, effort: Effort, plans: int = 1
) -> Parts:
    """Run the pairwise and the joint certificate, whose bets are one of so many possible plans."""
    atoms = _atoms(counts, questions, effort.capacity)
    if len(atoms.pair) > _MOST_OUTCOMES:
        found = pairwise_part(counts, _with(questions, joint_bound.BOX_SHARE), effort)
        return found | {"joint": found["pairwise"]}
    whole, split = compacted(atoms, _atoms(counts, questions, effort.capacity, dealt))
    question, states = _asked(questions), joint_bound.contrasted(whole)
    shares, risk = cast(dealt.shares, question.risk.dtype), question.risk / plans
    return _joint(whole, split, shares, states, question, risk, effort.max_iterations)


def betting_part(episodes: Episodes, question: Question, discount_stops: bool) -> Parts:
    """Spend all the risk on betting. If the log refutes its probabilities, nothing is gained."""
    if concrete(episodes) and not (episodes.capacity and (episodes.initial_state >= 0).any()):
        return {"betting": question.interval(0 * question.limits)}
    weights = weighed(episodes, question, discount_stops)
    return _betting(weights, question, refuted(episodes, question.policy))


def all_parts(
    key: PRNGKeyArray,
    episodes: Episodes,
    questions: Questions,
    bets: bool,
    discount_stops: bool,
    effort: Effort,
) -> tuple[Parts, Bool[Array, ""]]:
    """Run every part that applies to independent episodes; also tell whether their counts fit."""
    parts, share = {}, betting_share(episodes.num_episodes) * bets
    if bets:
        parts = _apart(lambda x: betting_part(episodes, x, discount_stops), _with(questions, share))
    schedule = batches.at_random(key, episodes)
    found, fits = _model_parts(episodes, schedule, _with(questions, 1 - share), effort, 1)
    return parts | found, fits


def ordered_parts(
    episodes: Episodes, questions: Questions, effort: Effort
) -> tuple[Parts, Bool[Array, ""]]:
    """Run the parts that hold for any logger and any stopping rule, on a log in time order."""
    schedule = batches.in_time(episodes)
    return _model_parts(episodes, schedule, questions, effort, len(batches.LENGTHS))


def gain_parts(
    key: PRNGKeyArray,
    episodes: Episodes,
    questions: Questions,
    bets: bool,
    discount_stops: bool,
    effort: Effort,
) -> tuple[Parts, Bool[Array, ""]]:
    """Do what `all_parts` does for one policy's value, less the episodes' mean return."""
    episodes, (half,) = fetched(episodes), _with(questions, 0.5)
    xp, live = namespace(episodes), episodes.available.any(axis=1, keepdims=True)
    # With all actions taken as one, every importance weight is 1.
    merged = dataclasses.replace(
        episodes, action=0 * episodes.action, available=live,
        behavior_probability=xp.ones_like(episodes.reward), exact_probabilities=True,
    )  # fmt: skip
    same = dataclasses.replace(half, policy=cast(live, half.policy.dtype))
    logged = betting_part(merged, same, discount_stops)["betting"]
    found, fits = all_parts(key, episodes, (half,), bets, discount_stops, effort)
    return {name: _less(ends, logged) for name, ends in found.items()}, fits


def pairs_charged(num_pairs: int, layers: int = 1) -> float:
    """Return the size of a union bound that holds even if the log decided which pairs to list.

    With several layers of so many pairs, return each layer's share of it.
    """
    return 5.5 * (layers * max(num_pairs, 1)) ** 1.25 / layers


def intersect(parts: Parts, valid: Bool[Array, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the intersection of the parts' intervals, or NaN if traced inputs were invalid."""
    xp = namespace(parts, valid)
    ends = xp.where(valid, xp.stack(list(parts.values())), np.nan)
    return ends[:, 0].max(), ends[:, 1].min()


def _model_parts(
    episodes: Episodes, schedule: Schedule, questions: Questions, effort: Effort, plans: int
) -> tuple[Parts, Bool[Array, ""]]:
    counts, cell = count_cells(episodes, effort.capacity)
    horizon = questions[0].horizon
    if horizon is None:
        dealt = batches.of_episodes(episodes, counts, cell, schedule)
        return joint_parts(counts, dealt, questions, effort, plans), counts.valid
    # The pairwise part uses every step for every number of steps to go, and the joint part for one.
    questions = _with(questions, 0.5)
    parts = pairwise_part(counts, questions, effort)
    if timed := batches.unrolled(episodes, questions):
        # A censored step has no cell, but needs one where it ends the horizon.
        room = effort.capacity and effort.capacity * horizon + episodes.available.size
        effort = effort._replace(capacity=room and min(room, max(episodes.capacity, 1)))
        found, fits = _model_parts(timed[0], schedule, timed[1], effort, plans)
        return parts | {"joint": found["joint"]}, counts.valid & fits
    return parts, counts.valid


def _asked(questions: Questions) -> Question:
    """Return the one question, without the arrays that the atoms hold, so as to compile less."""
    asked = questions[0] if len(questions) == 1 else difference_of(*questions)
    initial = None if asked.initial is None else asked.initial[:0]
    return dataclasses.replace(asked, policy=asked.policy[:0, :0], initial=initial)


def _atoms(
    counts: Counts, questions: Questions, capacity: int | None, dealt: Batches | None = None
) -> Atoms:
    if len(questions) == 1:
        return both_sides(counts, questions[0], capacity, dealt)
    return coupled(counts, questions[0], questions[1], capacity, dealt)


def _with(questions: Questions, share: float) -> Questions:
    return tuple(dataclasses.replace(x, risk=x.risk * share) for x in questions)


def _apart(run: Callable[[Question], Parts], questions: Questions) -> Parts:
    """Run a part that cannot pair two policies: on each of them, with half the risk."""
    if len(questions) == 1:
        return run(questions[0])
    first, second = map(run, _with(questions, 0.5))
    return {name: _less(first[name], second[name]) for name in first}


def _less(first: Float[Array, " 2"], second: Float[Array, " 2"]) -> Float[Array, " 2"]:
    first, second = fetched((first, second))
    ends = first - second[::-1]
    return ends - SIGNS * np.finfo(ends.dtype).eps * abs(ends)


@kernel()
def _pairwise(atoms: Atoms, question: Question, max_iterations: Array) -> Parts:
    box = pairwise_box(kl_sets(atoms, question, question.risk), question, max_iterations)
    return {"pairwise": question.interval(box.start)}


@kernel()
def _joint(
    whole: Atoms,
    split: Atoms,
    shares: Float[Array, " B"],
    states: Int[Array, " M"],
    question: Question,
    risk: Float[Array, ""],
    max_iterations: Array,
) -> Parts:
    sets = kl_sets(whole, question, question.risk * joint_bound.BOX_SHARE)
    box, bets = (
        pairwise_box(sets, question, max_iterations),
        joint_bound.list_bets(whole, states, risk),
    )
    gaps = joint_bound.joint_gaps(split, shares, bets, sets, box)
    return {"pairwise": question.interval(box.start), "joint": question.interval(gaps)}


@kernel()
def _betting(weights: Weights, question: Question, void: Bool[Array, ""]) -> Parts:
    gaps = betting_gaps(weights, question, question.risk)
    return {"betting": question.interval(gaps * (~void).astype(gaps.dtype))}
