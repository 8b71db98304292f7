"""Reads a log from a file or a data frame."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.logs import ordering, roles
from jaxoff.logs.assembly import check_options, from_steps
from jaxoff.logs.audit.flags import check_flags
from jaxoff.logs.audit.tables import audit
from jaxoff.logs.features import RawFeatures, read_names
from jaxoff.logs.labels import Coded, combine, to_array
from jaxoff.logs.layouts import as_steps, with_copies
from jaxoff.logs.log import Log, Origin, from_episodes
from jaxoff.logs.roles import Columns, Found, read_labels
from jaxoff.logs.rows import Ends, Missing, RawRows
from jaxoff.logs.states import States, constant
from jaxoff.logs.tables.column import Column
from jaxoff.logs.tables.sources import check_rows, check_source, open_table
from jaxoff.logs.tables.table import Table


def read(
    source: Any,
    *,
    features: Any = None,
    columns: Columns | None = None,
    ends: Ends = None,
    missing: Missing = "error",
    decimal: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Read and check a table with one row for each step.

    It needs the columns `state` and `reward`, and may have `episode`, `action`, `step`,
    `next_state`, `terminated`, `truncated`, `behavior_probability`, `cluster` and `count`. It is
    refused if another column shows that it would be misread.

    Args:
        source: The path of a CSV, Parquet, JSON Lines, Excel or Feather file, or of a folder or a
            pattern of files; a pandas, Polars or Arrow table; a dict of columns; `Episodes`; or a
            `Log`, which is returned as it is.
        features: Columns of numbers or categories that describe each step; see `jo.evaluate`.
            `state` is then optional.
        columns: The source's own names, as in `{"episode": "patient", "state": ["x", "y"]}`.
            None means that no column has the role. The role `time` orders rows as `step` does, but
            may have gaps, and `ignore` keeps columns out of the checks. The state may have parts
            from `binned`, `previous` and `step_number`. The reward may be a function, which gets
            `{column: array}`.
        ends: How an episode ended if its last row has no flag: "terminated" if nothing could be
            earned after it, "truncated" if the process went on. With a `terminated` column the
            default is "truncated"; without one there is no default.
        missing: "cut" cuts an episode off at its first missing value or gap, instead of raising.
        decimal: The decimal mark, for text in which it is ambiguous, as in 1,234.
        encoding: A text file's encoding, unless it is UTF-8 or has a byte-order mark.

    >>> table = dict(episode=[1, 1, 2], state=["b", "a", "a"], action=[0, 0, 1], reward=[0, 1, 2])
    >>> jo.logs.read(table, ends="terminated")
    Log(2 episodes, 3 steps, 2 states, 2 actions)
    """
    return read_log(
        source, ("state", "reward"), columns, ends, missing, decimal, encoding, features
    )


def read_log(
    source: Any,
    required: Sequence[str],
    columns: Columns | None = None,
    ends: Ends = None,
    missing: Missing = "error",
    decimal: str | None = None,
    encoding: str | None = None,
    features: Any = None,
) -> Log:
    """Do what `read` does, for a table that needs only the `required` roles."""
    check_options(ends, missing)
    if isinstance(source, Log | Episodes):
        if columns or ends or missing != "error":
            kind = type(source).__name__
            raise ValueError(f"columns, ends and missing apply to tables, not to {kind}")
        return source if isinstance(source, Log) else from_episodes(source)
    if isinstance(source, Counts):
        raise TypeError(
            "Counts do not tell which steps share an episode, as an interval needs; pass episodes, "
            "such as those of jo.logs.from_rollout, or take jo.value(jo.estimate(counts, ...), ...)"
        )
    check_source(source)
    given, formula = roles.read_roles(columns), (columns or {}).get("reward")
    names = read_names(features)
    reopen = functools.partial(
        open_table, source, "the log", [*roles.wanted(given), *names], decimal, encoding
    )
    with reopen() as table:
        given = roles.with_features(table, given, names)
        found = roles.locate(table, given, required)
        as_read, states = raw_rows(table, found, formula if callable(formula) else None)
        raw = RawFeatures.read(table, names, len(as_read))
        rows = raw.as_states(as_read)
        if "episode" not in found.columns:
            rows, ends = ordering.with_episodes(rows, ends or _lone_ends(rows, given))
        rows = raw.restored(audit(table, found, given, ordering.in_order(rows)), as_read)
        clock = rows.step if "time" in found.columns else None
        states, ordered = states.remembering(ordering.without_gaps(rows, missing))
        rows = as_steps(ordered, missing)
        if "truncated" in found.columns and missing != "cut":
            check_flags(rows, "pass columns={'truncated': None} (--columns truncated=)")
        log = from_steps(rows := with_copies(rows), ends)
    actions = [table.header[i] for i in found.columns.get("action", ())]
    rewinds = clock is not None and bool((clock[1:] < clock[:-1]).any())
    origin = Origin(states.size, rows.origin, reopen, states.measured(rows), rewinds)
    log = dataclasses.replace(log, features=raw.of_steps(ordered, rows))
    return log.described({"state": states.headings, "action": actions}, origin)


def _lone_ends(rows: RawRows, given: roles.Given) -> Ends:
    """A user who says that there are no episodes, in a table without ends, has single decisions."""
    plain = all(x is None for x in (rows.terminated, rows.truncated, rows.next_state))
    return "terminated" if plain and "episode" in given else None


def raw_rows(
    table: Table, found: Found, formula: Callable[[Any], Any] | None = None
) -> tuple[RawRows, States]:
    """Read each role's columns. Without ids, all rows have one episode so far."""
    check_rows(table, next((x[0] for x in found.columns.values()), 0))
    values: dict[str, Any] = {}
    for role, places in found.columns.items():
        if role not in ("state", "next_state", "ignore"):
            values |= read_role(role, [Column(table, i) for i in places])
    size = len(values["reward"]) if "reward" in values else Column(table, 0).size()
    if "reward" not in values:
        values["reward"] = np.zeros(size) if formula is None else _paid(formula, table, size)
    states = States.read(table, found, size)

    def error(role: str, row: int, message: str) -> ValueError:
        places = found.columns.get(role) or found.columns.get("time" if role == "step" else "", [])
        return table.error(places, row, message)

    values |= states.joined(memory=False)
    values.setdefault("episode", Coded(np.zeros(size, np.int32), range(1)))
    values.setdefault("action", constant(size))
    return RawRows(error, **values), states


def read_role(role: str, columns: list[Column]) -> dict[str, Any]:
    if role in ("episode", "action", "cluster"):
        parts = [read_labels(column, role) for column in columns]
        for column, part in zip(columns, parts, strict=True):
            if role != "action" and part.codes.min() < 0:
                column.refuse(part.codes < 0, "stands for a missing value")
        return {role: combine(parts)}
    if role in ("terminated", "truncated"):
        return {role: columns[0].flags()}
    if role in ("step", "time"):
        step, whole = columns[0].moments()
        return {
            "step": step,
            "counted": whole and role == "step",
            "spaced": not whole and role == "step",
        }
    return {role: columns[0].numbers(complete=False)}


class _RawColumns(Mapping):
    """A table's columns as arrays, read when a user's function asks for them."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __getitem__(self, name: str) -> np.ndarray:
        column = Column(self._table, self._table.require(name))
        if column.holds_numbers():
            return column.numbers(complete=False)
        codes, labels = column.labels()
        return to_array(labels)[codes]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.header)

    def __len__(self) -> int:
        return len(self._table.header)


def _paid(formula: Callable[[Any], Any], table: Table, size: int) -> Float[np.ndarray, " T"]:
    reward = np.asarray(formula(_RawColumns(table)))
    if reward.shape not in ((), (size,)) or reward.dtype.kind not in "biuf":
        raise ValueError(
            f"the reward function returned {reward.dtype} of shape {reward.shape}; expected a "
            f"number for each of the {size:,} rows"
        )
    reward = np.broadcast_to(reward, size).astype(np.float64)
    if np.isinf(reward).any():
        raise table.error([], int(np.isinf(reward).argmax()), "the reward function gives infinity")
    return reward
