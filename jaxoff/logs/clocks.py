"""Uses a log's dates and times to detect rows that are out of order or missing."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxoff.logs.table import Table

CLOCK_NAMES = ("date", "datetime", "timestamp", "timestep", "time", "day", "week", "month")
_EVIDENCE, _SAMPLE = 10, 10_000
_REGULAR, _SLACK = 0.75, 0.15  # Months differ in length by a tenth.


def check_table_order(table: Table, episode: Int[np.ndarray, " T"], used: Collection[int]) -> None:
    """Refuse to use the table's row order if an undeclared time column contradicts it."""
    for name in CLOCK_NAMES:
        try:
            if (column := table.find(name)) is None or column in used:
                continue
            moments, _ = table.moments(column)
        except ValueError:
            continue
        order = np.argsort(episode, kind="stable")
        inside, moments = np.diff(episode[order]) == 0, moments[order]
        back, on = inside & (moments[1:] < moments[:-1]), inside & (moments[1:] > moments[:-1])
        # A column of months or weekdays also decreases at times, but seldom.
        if back.sum() >= max(_EVIDENCE, on.sum() / 2):
            name = table.header[column]
            raise table.error(
                [column],
                int(order[1:][back].min()),
                "it is earlier than its episode's row before. To order the rows by this column, "
                f"pass columns={{'time': {name!r}}} (--columns time=...); to keep the table's "
                "order, columns={'step': None} (--columns step=)",
            )


def skipped(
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
