"""Refuses rollouts whose own contents contradict the way in which they are to be read."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.runtime import Array

_SAMPLE, _TELLING = 2**7, 10
_OTHERWISE = "If they are as stated, pass check=False"


def check_resets(
    real: Bool[Array, " T *B"], reward: Float[Array, " T *B"], ended: Bool[Array, " T *B"]
) -> Bool[Array, ""]:
    """Require that the rows which only reset an environment pay nothing and have no flag."""
    idle = (
        real
        | ((reward == 0) & ~ended)
        | (np.arange(len(real)) == 0).reshape(-1, *[1] * (real.ndim - 1))
    )
    return checks.require(
        idle,
        "row [{at}] follows an end, and has a reward or a flag. With autoreset='next_step' such "
        f"a row only resets, so these rollouts seem to be 'same_step'. {_OTHERWISE}",
    )


def check_first_rows(
    state: Int[np.ndarray, " T *B"],
    reward: Float[np.ndarray, " T *B"],
    terminated: Bool[np.ndarray, " T *B"],
    ended: Bool[np.ndarray, " T *B"],
    fresh: Bool[np.ndarray, "*B"],
) -> None:
    """Refuse "same_step" if the row after an end is idle, and the start comes a row later."""
    starts, after = state[0][fresh], np.zeros_like(ended)
    after[1:] = ended[:-1]
    if not len(starts) or terminated[:-2].sum() < _TELLING or (ended | (reward != 0))[after].any():
        return
    at_once, later = (
        np.isin(state[k:][: len(state) - 2][terminated[:-2]], starts).mean() for k in (1, 2)
    )
    if (
        at_once == 0
        and later > 0.9
        and not np.isin(state[1:][terminated[:-1]], state[~after]).any()
    ):
        raise ValueError(
            "each row after a termination pays nothing and shows a state that no step is taken in, "
            f"so these rollouts seem to be autoreset='next_step'. {_OTHERWISE}"
        )


def check_axes(
    state: Int[np.ndarray, " T *B"],
    action: Int[np.ndarray, " T *B"],
    truncated: Bool[np.ndarray, " T *B"],
    ended: Bool[np.ndarray, " T *B"],
) -> None:
    """Refuse [B, T] arrays, as the flags or the states show them."""
    if state.ndim != 2 or min(state.shape) < 2:
        return
    limited = _has_limit(truncated.T, ended.T) and not _has_limit(truncated, ended)
    if limited or _never_adjacent(ended) or _leads_across(state, action):
        raise ValueError(
            f"the steps seem to run along the second axis; transpose to [T, B]. {_OTHERWISE}"
        )


def _has_limit(truncated: Bool[np.ndarray, "T B"], ended: Bool[np.ndarray, "T B"]) -> bool:
    """Tell whether, along the first axis, every cut comes equally long after the end before it."""
    lane, time = np.nonzero(ended.T)
    follows, cut = np.append(False, np.diff(lane) == 0), truncated.T[lane, time]
    lengths = np.where(follows, np.diff(time, prepend=0), time + 1)
    # A lane's first episode may have been running already.
    lengths = lengths[cut & follows] if (cut & follows).any() else lengths[cut]
    return len(lengths) >= _TELLING / 2 and lengths.min() == lengths.max() > 1


def _never_adjacent(ended: Bool[np.ndarray, "T B"]) -> bool:
    """Tell whether ends are neighbours by chance in a column, but never in a row."""
    by_chance = ended.mean() ** 2 * ended.size
    along, across = (ended[1:] & ended[:-1]).sum(), (ended[:, 1:] & ended[:, :-1]).sum()
    return bool(across == 0 and along > by_chance / 2 > _TELLING)


def _leads_across(state: Int[np.ndarray, "T B"], action: Int[np.ndarray, "T B"]) -> bool:
    """Tell whether a step says far more of the next column than of the next row."""
    rows = max(_SAMPLE, _SAMPLE**2 // state.shape[1])
    state, action = (x[:rows, : max(_SAMPLE, _SAMPLE**2 // len(x))] for x in (state, action))
    along, across, unrelated = (
        surprise(state[:-1, :-1], action[:-1, :-1], x)
        for x in (state[1:, :-1], state[:-1, 1:], state[1:, 1:])
    )
    return unrelated - across > max(5 * _TELLING, 0.1 * state.size, 4 * abs(unrelated - along))


def surprise(
    state: Int[np.ndarray, "*steps"],
    action: Int[np.ndarray, "*steps"],
    other: Int[np.ndarray, "*steps"],
) -> float:
    """Return the nats that it takes to state `other`, given each step's state and action."""
    pair = state.astype(np.int64) * (int(action.max()) + 1) + action
    _, pair, pairs = np.unique(pair.ravel(), return_inverse=True, return_counts=True)
    triples = np.unique(pair * (int(other.max()) + 1) + other.ravel(), return_counts=True)[1]
    return float(pairs @ np.log(pairs) - triples @ np.log(triples))
