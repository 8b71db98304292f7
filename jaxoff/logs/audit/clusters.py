"""Looks for a column that groups episodes which depend on each other."""

import re

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.logs.audit.spare import Spare, num_distinct, paths, together
from jaxoff.logs.rows import RawRows
from jaxoff.runtime import divide

_FEW, _SEVERAL, _MANY = 5, 20, 100
# A name only breaks a tie, where the contents would suit a region as well as a user.
_ID = re.compile(r"(?i:(^|[\W_])id$|user|customer|client|account|patient|subject)|[a-z]I[dD]$")


def check_clusters(spare: Spare, returns: Float[np.ndarray, " N"]) -> None:
    """Refuse groups whose episodes earn alike, unless they could be levels of an age or a region.

    `returns` holds the total reward of each episode of the whole log.
    """
    rows, first = spare.rows, spare.rows.first & (spare.groups >= 0)
    group = together(spare.groups[first])
    size = int(group.max(initial=-1)) + 1
    if not _FEW <= size <= len(group) / 1.2:
        return
    pair = together(rows.state.codes[first], rows.action.codes[first])
    residual = _centred(returns[rows.episode.codes[first]], pair)
    excess, own, error = _dependence(group, residual)
    if excess <= max(0.2 * own, 2 * error) or _is_summary(rows, first, group, pair, residual):
        return
    assigned, total = _agreement(rows, spare.groups) > 0.5, np.bincount(group, residual)
    if assigned and not rows.first.all():
        # The arms of an experiment earn alike too, but only through their actions.
        left, scale, noise = _dependence(group, _surprises(rows, returns)[first[rows.first]])
        if left <= max(0.2 * scale, 2 * noise):
            return
    # An age has about the same effect as the next age, and a user has not.
    smooth = bool(spare.readings) and (total[1:] * total[:-1]).sum() > excess / 2
    many = size >= (_SEVERAL if _ID.search(spare.name) else _MANY)
    if assigned or (many and not smooth and excess > max(0.5 * own, 5 * error)):
        spare.refuse(
            first,
            f"episodes that share a value of this column {'act and ' * assigned}earn alike. If it "
            f"is a user or a site, pass columns={{'cluster': {spare.name!r}}} (--columns "
            "cluster=...); if it describes the case, add it to the state",
            "it is neither",
        )


def _dependence(
    group: Int[np.ndarray, " N"], residual: Float[np.ndarray, " N"]
) -> tuple[float, float, float]:
    """Return the sum of products of residuals within groups, that of squares, and its error.

    The products add to the variance of a mean. They average to 0 if episodes are independent.
    """
    total, own = np.bincount(group, residual), np.bincount(group, residual**2)
    error = np.sqrt(2 * max((own**2).sum() - (residual**4).sum(), 0))
    return (total**2 - own).sum(), own.sum(), error


def _surprises(rows: RawRows, returns: Float[np.ndarray, " N"]) -> Float[np.ndarray, " U"]:
    """Sum over each episode how much better its steps went than others of their pairs.

    In a Markov process that averages to 0, whatever the episode's policy.
    """
    heads, last, reward = np.flatnonzero(rows.first), rows.last, np.nan_to_num(rows.reward)
    # A sample may lack an episode's later rows.
    reward[last] += returns[rows.episode.codes[heads]] - np.add.reduceat(reward, heads)
    earned = reward.cumsum()
    to_go = earned[last][rows.first.cumsum() - 1] - earned + reward
    worth = to_go - _centred(to_go, together(rows.state.codes))
    outcome = reward + np.where(last, 0, np.roll(worth, -1))
    return np.add.reduceat(_centred(outcome, together(rows.state.codes, rows.action.codes)), heads)


def _is_summary(
    rows: RawRows,
    first: Bool[np.ndarray, " T"],
    group: Int[np.ndarray, " N"],
    pair: Int[np.ndarray, " N"],
    residual: Float[np.ndarray, " N"],
) -> bool:
    """Tell whether groups were made afterwards, from the episodes' returns or from their paths."""
    cell = together(group, pair)
    left, freedom = _centred(residual, cell), len(cell) - cell.max() - 1
    if (left**2).sum() < 0.01 * freedom * (residual**2).mean():
        return True
    path = paths(rows)[first[rows.first]]
    return not rows.first.all() and num_distinct(group, path) == num_distinct(group)


def _centred(x: Float[np.ndarray, " N"], group: Int[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    residual = x - divide(np.bincount(group, x), np.bincount(group))[group]
    return np.where(abs(residual) > 1e-9 * abs(x).max(), residual, 0)


def _agreement(rows: RawRows, group: Int[np.ndarray, " T"]) -> float:
    """Return Cohen's kappa for the actions of two episodes of one group in one state."""
    visits = np.unique(together(rows.episode.codes, rows.state.codes), return_index=True)[1]
    state, action, group = (x[visits] for x in (rows.state.codes, rows.action.codes, group))

    def others(*keys: np.ndarray) -> np.ndarray:
        codes = together(*keys)
        return np.bincount(codes)[codes] - 1

    pairs = others(state, group)
    chance = (pairs * divide(others(state, action), others(state))).sum()
    room = pairs.sum() - chance
    return float((others(state, group, action).sum() - chance) / room) if room > _SEVERAL else 0.0
