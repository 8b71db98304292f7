"""Checks that the episodes are the right ones: not several under one id, nor one in pieces."""

import re

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.logs.audit.spare import Spare, num_distinct, together, z_score
from jaxoff.logs.ordering import EPISODE_HINT
from jaxoff.logs.rows import RawRows
from jaxoff.runtime import run_starts

_SURE, _FEWEST = 4, 3
# Names only break a tie, where the contents would also suit a table of single decisions.
_EPISODE = re.compile(r"episode|session|traj|patient|subject", re.IGNORECASE)
_END_FLAG = re.compile(r"(is.?)?(done|terminal|last|end|timeout)s?", re.IGNORECASE)


def check_restarts(spare: Spare, episode: list[str]) -> None:
    """Refuse ids that stand for another episode with each value of this column, such as a user."""
    rows, group = spare.rows, spare.groups
    if spare.constant or (spare.dated and spare.timed):
        return
    piece = together(rows.episode.codes, group)
    heads = np.zeros(len(rows), bool)
    heads[np.unique(piece, return_index=True)[1]] = True
    state = rows.state.codes
    of_state = num_distinct(state, group) == num_distinct(state)
    if heads.mean() > 0.9 or (of_state and not _in_blocks(rows, group, piece)):
        return
    later = heads & ~rows.first
    if _pieces_are_episodes(rows, group, piece, heads):
        both = [spare.name, *episode]
        spare.refuse(
            later,
            "this row's episode id was already used with another value of this column. If the ids "
            f"restart for each, pass columns={{'episode': {both}}} (--columns episode=...)",
            "the episode goes on",
        )


def _pieces_are_episodes(
    rows: RawRows,
    group: Int[np.ndarray, " T"],
    piece: Int[np.ndarray, " T"],
    heads: Bool[np.ndarray, " T"],
) -> bool:
    """Judge the pieces into which groups cut the episodes by the states at their `heads`."""
    state, later, inner = rows.state.codes, heads & ~rows.first, ~heads

    def stand_out(marked: Bool[np.ndarray, " T"]) -> bool:
        score = _start_scores(state, marked, inner)
        gap = score[marked].mean() - score[inner].mean()
        return bool(gap * np.sqrt(marked.sum()) > _SURE * score[inner].std())

    blocks = _in_blocks(rows, group, piece)
    score = _start_scores(state, rows.first, inner)
    start, again = (score[x].mean() - score[inner].mean() for x in (rows.first, later))
    if blocks and run_starts(piece[np.argsort(rows.places)]).sum() == heads.sum():
        # This is how ids restart, unless the states show that episodes go on from block to block.
        return bool(not stand_out(rows.first) or again > start / 4 or stand_out(later))
    jumps = z_score((score - np.roll(score, 1))[later]) > _SURE
    return bool(jumps and again > 0.75 * start > 0 and (blocks or group.max() >= 2))


def _start_scores(
    state: Int[np.ndarray, " T"], first: Bool[np.ndarray, " T"], inner: Bool[np.ndarray, " T"]
) -> Float[np.ndarray, " T"]:
    """Return how much more often other rows show each row's state at a start than further on."""
    early, late = ((np.bincount(state + 1, x)[state + 1] - x) / x.sum() for x in (first, inner))
    return early - late


def _in_blocks(rows: RawRows, group: Int[np.ndarray, " T"], piece: Int[np.ndarray, " T"]) -> bool:
    """Tell whether the source holds one block of rows for each value, and all share some id."""
    order, episode = np.argsort(rows.places), rows.episode.codes
    groups, episodes = (run_starts(x[order]).sum() for x in (group, episode))
    if groups > num_distinct(group) or episodes <= rows.first.sum():
        return False
    return bool(np.bincount(episode[np.unique(piece, return_index=True)[1]]).max() >= 0.9 * groups)


def check_unnamed_ids(spare: Spare) -> None:
    """In a table read without ids, refuse a column that divides the rows into other episodes."""
    rows, group = spare.rows, spare.groups
    ended, size = rows.flag("terminated") | rows.flag("truncated"), num_distinct(group)
    if rows.terminated is None and size == 2 and _END_FLAG.fullmatch(spare.name):
        advice = "pass it as 'terminated' or 'truncated' in columns"
        spare.refuse(group > 0, f"this column may end the episodes; {advice}", "it does not")
    agrees = spare.constant and not rows.first.all()
    if agrees or spare.dated or not _FEWEST <= size <= 0.9 * len(rows):
        return
    if _stops_at(ended, group) if ended.any() else _makes_paths(spare):
        advice = f"this column may tell the episodes apart; {EPISODE_HINT}"
        spare.refuse(np.ones(len(rows), bool), advice, "it does not")


def _stops_at(ended: Bool[np.ndarray, " T"], group: Int[np.ndarray, " T"]) -> bool:
    """Tell whether no group has a row after one of its flags."""
    final = len(group) - 1 - np.unique(group[::-1], return_index=True)[1]
    return bool(ended[final].sum() == ended.sum() >= max(_FEWEST, len(final) / 20))


def _makes_paths(spare: Spare) -> bool:
    """Tell whether a column's groups are short, and move through states as episodes do."""
    state, group = spare.rows.state.codes, spare.groups
    size = num_distinct(group)
    # A region makes a few large groups, and an age that is in the state never changes it.
    if 10 * size**2 < len(group) or num_distinct(state, group) == size:
        return False
    if run_starts(group).sum() == size or _EPISODE.search(spare.name):
        return True
    order = np.argsort(group, kind="stable")
    first = run_starts(group[order])
    score = _start_scores(state[order], first, ~first)
    return z_score((np.roll(score, 1) - score)[np.roll(first, 1) & ~first]) > _SURE
