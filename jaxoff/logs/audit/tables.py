"""Decides which checks a table needs, given the roles that it has."""

import functools

import numpy as np

from jaxoff.logs.audit import clusters, counts, ids
from jaxoff.logs.audit.order import check_order
from jaxoff.logs.audit.spare import spares
from jaxoff.logs.roles import Found, Given
from jaxoff.logs.rows import RawRows
from jaxoff.logs.tables.column import Column
from jaxoff.logs.tables.table import Table
from jaxoff.runtime import run_starts

_TELLING = 10


def audit(table: Table, found: Found, given: Given, rows: RawRows) -> RawRows:
    """Check ordered rows against the table's other columns. Naming a role ends its check."""
    if rows.count is not None and "count" not in given:
        rows = counts.with_usual_count(rows)
    columns = found.columns
    episode = [table.header[i] for i in columns.get("episode", ())]
    used = {i for places in columns.values() for i in places}
    if len(used) == len(table.header) and not table.partitions:
        return rows
    # Next states, step numbers and flags each show that the rows are in order, under the right ids.
    doubtful = (
        rows.next_state is None and not rows.counted and not (episode and _ends_confirm(rows))
    )
    others = list(spares(table, used, rows, varying=doubtful or not episode))
    unordered = rows.step is None and rows.next_state is None and "step" not in given
    if unordered:
        _check_partitions(table, rows)
    for spare in others if episode and doubtful else ():
        ids.check_restarts(spare, episode)
    if unordered and doubtful:
        check_order(others)

    @functools.cache
    def returns() -> np.ndarray:
        totals = np.zeros(len(rows.episode.labels))
        heads = np.flatnonzero(rows.first)
        reward = np.nan_to_num(rows.reward) if np.isnan(rows.reward.sum()) else rows.reward
        totals[rows.episode.codes[heads]] = np.add.reduceat(reward, heads)
        return totals

    for spare in others:
        if not episode and "episode" not in given and rows.joined is None:
            ids.check_unnamed_ids(spare)
        if "cluster" not in columns and "cluster" not in given and spare.constant:
            clusters.check_clusters(spare, returns())
        if rows.count is None and "count" not in given and spare.constant:
            counts.check_unnamed_count(spare)
    return rows


def _ends_confirm(rows: RawRows) -> bool:
    """Tell whether flags show that the rows are in order, with one episode for each id."""
    ended, last = rows.flag("terminated") | rows.flag("truncated"), rows.last
    return bool((ended & ~rows.first).sum() >= _TELLING and not (ended & ~last).any())


def _check_partitions(table: Table, rows: RawRows) -> None:
    """Refuse episodes that were spread over folders, unless those are dates."""
    for index in table.partitions:
        if not (column := Column(table, index)).times():
            moves = run_starts(column.groups()[rows.places]) & ~rows.first
            if moves.any():
                raise table.error(
                    [index], int(rows.places[moves.argmax()]),
                    "the episode's rows lie in several folders, so their order is lost. Name the "
                    "column that orders them, with columns={'time': ...} (--columns time=...). If "
                    "the folders are in order, pass columns={'step': None} (--columns step=)",
                )  # fmt: skip
