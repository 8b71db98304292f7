"""Tells a column that counts identical episodes from one that counts something else."""

import numpy as np
from jaxtyping import Bool

from jaxoff.logs.audit.spare import Spare, paths, together
from jaxoff.logs.rows import RawRows
from jaxoff.runtime import run_starts
from jaxoff.runtime.distinct import distinct

_FEWEST_OUTCOMES, _FEWEST_EPISODES = 4, 10


def with_usual_count(rows: RawRows) -> RawRows:
    """Take a column named count for the number of episodes only if it looks like one."""
    count = rows.count
    assert count is not None
    if (run_starts(count) & ~rows.first).any() or not ((count >= 0) & (count % 1 == 0)).all():
        return rows.changed(count=None)
    if (count != 1).any():
        problem = (
            "this episode is identical to an earlier one, so the column may count something else. "
            "If it does say how many episodes each stands for, pass columns={'count': 'count'} "
            "(--columns count=count); otherwise columns={'count': None} (--columns count=)"
        )
        rows.refuse(_repeats(rows), "count", problem)
    return rows


def check_unnamed_count(spare: Spare) -> None:
    """Refuse whole numbers beside episodes that all differ, though many should be identical."""
    rows, first = spare.rows, spare.rows.first
    if not spare.readings or spare.dated or first.sum() < _FEWEST_OUTCOMES:
        return
    count = np.ma.filled(spare.readings[0][first].astype(float), 0)
    numbering = np.array_equal(np.sort(count), count.min() + np.arange(len(count)))
    if count.min() < 1 or (count % 1).any() or not np.ptp(count) or numbering:
        return
    if first.all():  # A table of counts lists nearly every outcome of every pair.
        pairs = together(rows.state.codes, rows.action.codes).max() + 1
        outcomes = len(np.unique(rows.reward))
        telling = min(pairs, outcomes) > 1 and len(rows) > 0.75 * pairs * outcomes
    else:  # Short episodes are the likely ones, and so have the large counts.
        lengths = np.diff(np.flatnonzero(first), append=len(rows))
        ordered = np.ptp(lengths) and np.corrcoef(np.log(count), np.log(lengths))[0, 1] < -0.5
        telling = ordered and np.median(count) <= 2 and len(count) >= _FEWEST_EPISODES
    if telling and not _repeats(rows).any():
        spare.refuse(
            first,
            "no two episodes are identical, and this column may say how many each stands for. If "
            f"so, pass columns={{'count': {spare.name!r}}} (--columns count=...)",
            "it does not",
        )


def _repeats(rows: RawRows) -> Bool[np.ndarray, " T"]:
    """Mark the first rows of episodes that are identical to an earlier one."""
    heads, repeated = np.flatnonzero(rows.first), rows.first.copy()
    shown = [x.codes for x in (rows.next_state, rows.cluster) if x is not None]
    values = [x for x in (rows.reward, rows.terminated, rows.behavior_probability) if x is not None]
    path = paths(rows, *shown, *(distinct(x)[1] for x in values))
    repeated[heads[np.unique(path, return_index=True)[1]]] = False
    return repeated
