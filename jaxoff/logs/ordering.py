"""Finds the episodes of a table, puts their rows in order, and checks that no step is missing."""

import numpy as np
from jaxtyping import Bool, Shaped

from jaxoff.logs.labels import renumbered, unite
from jaxoff.logs.rows import CUT_HINT, Ends, Missing, RawRows, numbered
from jaxoff.runtime import run_starts, stable_order
from jaxoff.runtime.distinct import distinct

CLOCK_FROM = 10**7  # Whole numbers this large are times, such as 20240131 or Unix seconds.
_DURATION = (
    1000  # Steps that are all this far apart are durations, which Parquet keeps as integers.
)
_CLOCK_HINT = "If the column is a clock, pass it as columns={'time': ...} (--columns time=...)"
RESTART_HINT = "If ids restart for each user, give both columns as the episode"
EPISODE_HINT = (
    "name the column of episode ids with columns={'episode': ...} (--columns episode=...)"
)
_EVIDENCE, _SAMPLE = 10, 10_000
_REGULAR, _SLACK = 0.75, 0.15  # Months differ in length by a tenth.


def in_order(rows: RawRows) -> RawRows:
    """Sort the rows by episode and step, if necessary."""
    first, step = rows.first, rows.step
    grouped = np.count_nonzero(first) == len(rows.episode.labels)
    if grouped and (step is None or (first[1:] | (step[1:] > step[:-1])).all()):
        return rows
    keys = rows.episode.codes
    if step is not None:
        moments, rank = distinct(step)
        keys = keys.astype(np.int64) * len(moments) + rank
    return rows.taken(stable_order(keys))


def with_episodes(rows: RawRows, ends: Ends) -> tuple[RawRows, Ends]:
    """Find the episodes of a table without ids, and say how its unflagged last rows end."""
    flagged = rows.terminated is not None or rows.truncated is not None
    if rows.step is not None and not rows.counted and (flagged or ends != "terminated"):
        rows = in_order(rows)
    first = np.roll(rows.flag("terminated") | rows.flag("truncated"), 1)
    first[0] = True
    if rows.step is not None and rows.counted:
        first |= rows.step == rows.step.min()
    if rows.next_state is not None and not _chained(rows, first):
        return _transitions(rows, ends), "truncated"
    if first[1:].any() or flagged or ends == "truncated":
        return rows.changed(episode=numbered(first)), ends
    if ends is None:
        raise rows.error(
            "episode", 0,
            f"nothing tells where episodes end; {EPISODE_HINT}, or that of their ends with "
            "columns={'terminated': ...}. If each row is a decision of its own, pass "
            "ends='terminated' (--ends terminated); if all rows are one path, ends='truncated'",
        )  # fmt: skip
    if rows.next_state is not None:
        return rows.changed(episode=numbered(first)), ends
    return rows.changed(episode=numbered(np.ones_like(first)), step=None), ends


def _chained(rows: RawRows, first: Bool[np.ndarray, " T"]) -> bool:
    """Tell whether each row leads to the next, except where an episode ends."""
    assert rows.next_state is not None
    _, own, theirs = unite(rows.state.labels, rows.next_state.labels)
    state, following = renumbered(rows.state.codes, own), renumbered(rows.next_state.codes, theirs)
    return bool((first[1:] | (following[:-1] == state[1:])).all())


def _transitions(rows: RawRows, ends: Ends) -> RawRows:
    """Make each row a piece of an episode, which shows a start only if its step says so."""
    assert rows.next_state is not None
    terminated, joined = rows.terminated, np.ones(len(rows), bool)
    if terminated is None and ends is None:
        raise rows.error(
            "next_state", 0,
            "the rows are single transitions, but none says whether it ended its episode. Name the "
            "column that does, with columns={'terminated': ...} (--columns terminated=...). Or "
            "pass ends='terminated' (--ends terminated) if episodes end in the states that no row "
            "starts from, or ends='truncated' if they never end",
        )  # fmt: skip
    if terminated is None and ends == "terminated":
        _, own, theirs = unite(rows.state.labels, rows.next_state.labels)
        terminated = ~np.isin(renumbered(rows.next_state.codes, theirs), own)
    if rows.step is not None and rows.counted and rows.step.min() in (0, 1):
        joined = rows.step != rows.step.min()
    if terminated is not None and terminated.all():  # Then each row is a whole episode.
        joined = np.zeros_like(joined)
    episode = numbered(np.ones(len(rows), bool))
    return rows.changed(episode=episode, terminated=terminated, joined=joined, step=None)


def without_gaps(rows: RawRows, missing: Missing) -> RawRows:
    """Refuse repeated steps and gaps, and mark the episodes whose first steps the log lacks.

    If there are any of those, `step` stays, counted from 0. Otherwise it is dropped.
    """
    step, first = rows.step, rows.first
    if step is None:
        return rows
    rows.refuse(~(first | run_starts(step)), "step", f"this step is repeated. {RESTART_HINT}")
    gaps, late = np.zeros(len(step), bool), None
    if rows.spaced:
        gaps = _skipped(step, first)
    elif rows.counted and step[first].min() < CLOCK_FROM:
        gaps[1:] = (np.diff(step) != 1) & ~first[1:]
        if gaps.any() and np.diff(step)[~first[1:]].min() >= _DURATION:
            return rows.changed(step=None)
        late = _late(rows, step, first)

    def problem(at: int) -> str:
        gap = f"there is a gap between steps {step[at - 1]} and {step[at]}"
        skip = "the steps keep to a period, but one is skipped before this row"
        return f"{skip if rows.spaced else gap}. {_CLOCK_HINT}. {CUT_HINT}"

    if missing != "cut":
        rows.refuse(gaps, "step", problem)
    rows = rows.changed(joined=late, step=None if late is None else step - step.min())
    return rows.cut(gaps) if gaps.any() else rows


def _late(
    rows: RawRows, step: Shaped[np.ndarray, " T"], first: Bool[np.ndarray, " T"]
) -> Bool[np.ndarray, " T"] | None:
    """Mark the first rows of episodes that begin later than most, if any do."""
    begins = step[first]
    lowest = begins.min()
    if begins.max() == lowest:
        return None
    late = first & (step != lowest)
    if lowest in (0, 1) and 2 * np.count_nonzero(late) <= len(begins):
        return late
    # No two episodes share a number if one counter runs through them all.
    if (np.sort(begins)[1:] <= np.sort(step[np.roll(first, -1)])[:-1]).any():
        origin = lowest if lowest in (0, 1) else "0 or 1"
        problem = f"most episodes lack step {origin}, so the log may not show how they start. "
        rows.refuse(late, "step", problem + _CLOCK_HINT)
    return None


def _skipped(
    moments: Shaped[np.ndarray, " T"], first: Bool[np.ndarray, " T"]
) -> Bool[np.ndarray, " T"]:
    """Mark the rows that follow a skipped period, if most rows are evenly spaced in time."""
    waits = np.diff(moments, prepend=moments[:1])
    sample = waits[~first][:: max(len(waits) // _SAMPLE, 1)]
    if len(sample) >= _EVIDENCE:
        period = np.median(sample)
        if np.mean(abs(sample - period) <= _SLACK * period) >= _REGULAR:
            return ~first & (waits >= 2 * (1 - _SLACK) * period)
    return np.zeros(len(first), bool)
