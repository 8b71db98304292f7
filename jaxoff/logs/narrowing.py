"""Lets each state number its own actions, so that a model's cost follows the log's rows.

A model treats all the actions that a state never shows alike. So a state needs a slot only for
each action that is logged or named there, and one more to show that there are others.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.episodes import Episodes
from jaxoff.logs.labelled import OTHERS, labelled_policy
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log, all_available, check_pairs
from jaxoff.logs.policies import Policy
from jaxoff.runtime import divide, run_heads, run_starts
from jaxoff.runtime.distinct import distinct, take

WIDE_FROM = 2**18  # Fewer pairs than this cost little, whatever the log.
MIN_LIMIT, MAX_LIMIT, PAIRS_PER_ROW = 2_000_000, 20_000_000, 4


def narrowed(
    log: Log, policies: Sequence[Policy], *, merge: bool = True
) -> tuple[Log, list[Policy]]:
    """Return the log and the policies in slots, if that at least halves a large model.

    With `merge`, a state that shows very many actions may keep one slot for the rarest of those
    that no policy names. Their steps then estimate one outcome, that of acting as logged.
    """
    episodes, (num_states, num_actions) = log.episodes, log.episodes.available.shape
    small, available = max(WIDE_FROM, episodes.capacity), episodes.available
    if available.size <= small or (any(available.strides) and not available.all()):
        return check_size(log, policies), list(policies)
    lists: list[Episodes | Policy] = [episodes, *policies]
    keys = [x.state.astype(np.int64) * num_actions + x.action for x in lists]
    pairs, index = distinct(np.concatenate(keys))
    logged, *named = np.split(index, np.cumsum(list(map(len, keys)))[:-1])
    wanted = np.zeros(len(pairs), bool)
    wanted[index[len(logged) :]] = True
    state, action = np.divmod(pairs, num_actions)
    slot = _ranks(state, np.bincount(logged, minlength=len(pairs)), wanted)
    if merge:
        last = max(small // num_states, slot[wanted].max(initial=0) + 1)
        crowded = np.bincount(state)[state] > last + 1
        slot, action = np.minimum(slot, last), np.where(crowded & (slot >= last), -1, action)
    width = int(slot.max()) + 2
    if 2 * width > num_actions:
        return check_size(log, policies), list(policies)
    narrow = dataclasses.replace(
        episodes,
        action=take(slot.astype(np.int32), logged),
        available=all_available(num_states, width),
        behavior_probability=_merged_probability(episodes, action[logged] < 0),
    )
    log = check_size(dataclasses.replace(log, episodes=narrow, whole=log), policies)
    slots = _filled(pairs, num_states, num_actions, width, np.bincount(state, minlength=num_states))
    slots[state, slot] = action
    return dataclasses.replace(log, slots=slots), [
        dataclasses.replace(x, action=slot[own], shape=(num_states, width))
        for x, own in zip(policies, named, strict=True)
    ]


def _merged_probability(
    episodes: Episodes, merged: Bool[np.ndarray, " T"]
) -> Float[np.ndarray, " T"] | None:
    """Give the steps of a merged slot its share of their state's steps as their probability."""
    if episodes.behavior_probability is None:
        return None
    share = divide(np.bincount(episodes.state, merged), np.bincount(episodes.state))
    return np.where(merged, share[episodes.state], episodes.behavior_probability)


def unmerged(policy: Float[np.ndarray, "_S K"], log: Log) -> dict[Label, dict[Label, float]]:
    """Label a policy on a log that may be narrowed. Merged actions share as logged."""
    rows, x = labelled_policy(log.states, log.actions, policy, log.slots), log.episodes
    if log.slots is None or log.whole is None:
        return rows
    merged = (log.slots[x.state, x.action] < 0) & (policy[x.state, x.action] > 0)
    state, action = x.state[merged], log.whole.episodes.action[merged]
    share = policy[state, x.action[merged]] / np.bincount(state)[state]
    for s, a, p in zip(state.tolist(), action.tolist(), share.tolist(), strict=True):
        row = rows[log.states[s]]
        row.pop(OTHERS, None)
        row[log.actions[a]] = row.get(log.actions[a], 0) + p
    return rows


def _ranks(
    state: Int[np.ndarray, " P"], steps: Int[np.ndarray, " P"], wanted: Bool[np.ndarray, " P"]
) -> Int[np.ndarray, " P"]:
    """Number each state's pairs: first those that are wanted, and then by their steps."""
    order, rank = np.lexsort((-steps, ~wanted, state)), np.empty(len(state), np.int64)
    rank[order] = np.arange(len(state)) - run_heads(run_starts(state[order]))
    return rank


def _filled(
    pairs: Int[np.ndarray, " P"], num_states: int, num_actions: int, width: int, used: np.ndarray
) -> Int[np.ndarray, "S K"]:
    """Put the first actions that a state does not use into its spare slots."""
    state, action = np.divmod(pairs, num_actions)
    taken = np.zeros((num_states, width), bool)
    taken[state[action < width], action[action < width]] = True
    free = np.argsort(taken, axis=1, kind="stable")
    spare = np.take_along_axis(free, np.maximum(np.arange(width) - used[:, None], 0), axis=1)
    return np.where(used[:, None] < width, spare, -1).astype(np.int32)


def check_size(log: Log, policies: Sequence[Policy]) -> Log:
    """Refuse a model that would be far larger than the log and the policies together."""
    num_states, width = log.episodes.available.shape
    rows = log.episodes.capacity + sum(len(x.state) for x in policies)
    limit = min(max(MIN_LIMIT, PAIRS_PER_ROW * rows), MAX_LIMIT)
    if num_states * width > limit:
        raise ValueError(
            f"{num_states:,} states with up to {width:,} actions each make {num_states * width:,} "
            f"pairs, and the limit for a log of this size is {limit:,}. Bin the states, or group "
            "the actions"
        )
    return log


def widened(
    table: np.ndarray, slots: Int[np.ndarray, "S K"] | None, num_actions: int
) -> np.ndarray:
    """Return an [S, K] array over slots as an [S, A] array over actions, without merged ones."""
    if slots is None:
        return table
    check_pairs(len(slots), num_actions)
    wide, (state, slot) = np.zeros((len(slots), num_actions), table.dtype), np.nonzero(slots >= 0)
    wide[state, slots[state, slot]] = table[state, slot]
    return wide


def find_slots(
    log: Log, state: Int[np.ndarray, " E"], action: Int[np.ndarray, " E"]
) -> Int[np.ndarray, " E"]:
    """Return the slot of each pair, or -1 if it has none."""
    if log.slots is None:
        return action
    stride = len(log.actions) + 1
    keys = (np.arange(len(log.slots))[:, None] * stride + log.slots).ravel()
    order, wanted = np.argsort(keys), state.astype(np.int64) * stride + action
    found = order[keys.searchsorted(wanted, sorter=order) % len(keys)]
    return np.where((keys[found] == wanted) & (action >= 0), found % log.slots.shape[1], -1)
