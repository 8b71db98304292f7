"""Reads a log from a file or a data frame."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.logs.assembly import Ends, RawRows, assemble
from jaxoff.logs.clocks import CLOCK_NAMES, check_table_order
from jaxoff.logs.labels import Coded, Label, combine, from_text, loosely, renumbered, spelling
from jaxoff.logs.log import Log, from_episodes
from jaxoff.logs.sources import is_table, open_table
from jaxoff.logs.table import Table

Columns: TypeAlias = Mapping[str, str | Sequence[str] | None]
_REQUIRED = ("episode", "state", "action", "reward")
_OPTIONAL = ("step", "next_state", "terminated", "truncated", "behavior_probability", "cluster")
_LABELS = ("episode", "state", "action", "next_state", "cluster")
ROLES = (*_REQUIRED, *_OPTIONAL, "time")
_BLANKS = {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "None", "null", "NULL", "\\N"}
_ROUNDED_ID = re.compile(r"[1-9]([.,][0-9]+)?[eE]\+(1[1-9]|[23][0-9])")


def read(
    source: Any,
    *,
    columns: Columns | None = None,
    ends: Ends = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Read and check a table with one row for each step.

    It needs the columns `episode`, `state`, `action` and `reward`, and may have `step`,
    `next_state`, `terminated`, `truncated`, `behavior_probability` and `cluster`.

    Args:
        source: The path of a CSV or Parquet file; a pandas, Polars or Arrow table; a dict of
            columns; `Episodes`; or a `Log`, which is returned as it is.
        columns: The source's own names, as in `{"episode": "patient", "state": ["x", "y"]}`.
            None ignores a column. The role `time` orders rows as `step` does, but may have gaps.
        ends: How an episode ended if its last row has no flag: "terminated" if nothing could be
            earned after it, "truncated" if the process went on. With a `terminated` column the
            default is "truncated"; without one there is no default.
        decimal: The decimal mark, for text in which it is ambiguous, as in 1,234.
        encoding: A text file's encoding, unless it is UTF-8 or has a byte-order mark.

    >>> table = dict(episode=[1, 1, 2], state=["b", "a", "a"], action=[0, 0, 1], reward=[0, 1, 2])
    >>> jo.logs.read(table, ends="terminated")
    Log(2 episodes, 3 steps, 2 states, 2 actions)
    """
    if isinstance(source, Log | Episodes):
        if columns or ends:
            raise ValueError(f"columns and ends apply to tables, not to {type(source).__name__}")
        return source if isinstance(source, Log) else from_episodes(source)
    if isinstance(source, Counts):
        raise TypeError(
            "Counts do not tell which steps share an episode, as an interval needs; pass episodes, "
            "such as those of jo.logs.from_rollout, or take jo.value(jo.estimate(counts, ...), ...)"
        )
    if not is_table(source) and not isinstance(source, Mapping):
        raise TypeError(
            "expected a path, a pandas, Polars or Arrow table, a dict of columns, or what an "
            f"adapter in jo.logs returns; got {type(source).__name__}"
        )
    given = _given(columns)
    names = _defaults(given) | given
    wanted = [name for group in names.values() for name in group] + ["next_state"]
    unstated = "step" not in given and not given.get("time")
    wanted += CLOCK_NAMES * unstated
    with open_table(source, "the log", wanted, decimal, encoding) as table:
        found = _locate(table, names, given)
        rows = _rows(table, found)
        if unstated and rows.step is None and rows.next_state is None:
            check_table_order(table, rows.episode.codes, [i for x in found.values() for i in x])
        log = assemble(rows, ends)
    own = {role: [table.header[i] for i in found[role]] for role in ("state", "action")}
    return dataclasses.replace(log, columns=own)


def _given(columns: Columns | None) -> dict[str, list[str]]:
    given = {}
    for role, names in (columns or {}).items():
        if role not in ROLES:
            raise ValueError(
                f"columns has the key {role!r}; it maps roles to the source's names, and the "
                f"roles are {', '.join(ROLES)}"
            )
        group = names if isinstance(names, list | tuple) else [] if names is None else [names]
        if (len(group) > 1 and role not in _LABELS) or (not group and role in _REQUIRED):
            raise ValueError(f"{role} takes one column, got {names!r}")
        given[role] = list(map(str, group))
    if given.get("time") and given.get("step"):
        raise ValueError("columns names both a step and a time; one is enough to order the rows")
    return given


def _defaults(given: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the default column names, except optional ones that the user gave another role."""
    taken = {name for group in given.values() for name in group}
    taken |= {"step"} if given.get("time") else set()
    names = {role: [role] for role in (*_REQUIRED, *(x for x in _OPTIONAL if x not in taken))}
    if "state" in given:
        names["next_state"] = [f"next_{name}" for name in given["state"]]
    return names


def _locate(
    table: Table, names: Mapping[str, list[str]], given: Mapping[str, list[str]]
) -> dict[str, list[int]]:
    """Return the positions of each role's columns."""
    found, lacking = {}, {}
    for role, group in names.items():
        places = [table.find(name) for name in group]
        if role == "next_state" and role not in given and None in places and len(group) == 1:
            places = [table.find(role)]
        if None not in places and places:
            found[role] = [place for place in places if place is not None]
        elif places and (role in _REQUIRED or role in given):
            lacking[role] = group[places.index(None)]
    if lacking:
        raise ValueError(
            f"{table.name} has no column {' or '.join(map(repr, lacking.values()))}; it has "
            f"{', '.join(map(repr, table.header[:30]))}. Give its own names with "
            f"columns={{{', '.join(f'{role!r}: ...' for role in lacking)}}} "
            f"(--columns {' '.join(f'{role}=...' for role in lacking)})"
        )
    if len(found.get("next_state", found["state"])) != len(found["state"]):
        raise ValueError("state and next_state must have the same number of columns")
    if table.is_empty():
        raise ValueError(f"{table.name} has no rows")
    return found


def _rows(table: Table, found: Mapping[str, list[int]]) -> RawRows:
    parts = {
        role: [_labels(table, column, role) for column in found[role]]
        for role in _LABELS
        if role in found
    }
    if "next_state" in parts:
        parts["next_state"] = list(map(_without_blanks, parts["state"], parts["next_state"]))
    values: dict[str, Any] = {role: combine(group) for role, group in parts.items()}
    for role, (column, *_) in found.items():
        if role in ("reward", "behavior_probability"):
            values[role] = table.numbers(column)
        elif role in ("terminated", "truncated"):
            values[role] = table.flags(column)
        elif role in ("step", "time"):
            values["step"], whole = table.moments(column)
            values["counted"] = whole and role == "step"
            values["spaced"] = not whole and role == "step"

    def error(role: str, row: int, message: str) -> ValueError:
        return table.error(found.get(role) or found["time"], row, message)

    return RawRows(error, **values)


def _labels(table: Table, column: int, role: str) -> Coded:
    """Read labels, and refuse those that a program has damaged on the way into a text file."""
    codes, labels = coded = table.labels(column, complete=role != "next_state")
    if table.body is None or not labels or isinstance(labels[0], int):
        return coded
    rounded = [_ROUNDED_ID.fullmatch(str(label)) is not None for label in labels]
    message = "looks like a long id that was rounded, and so may have met another; export it again"
    table.refuse(np.append(rounded, False)[codes], column, message)
    if role == "next_state":
        return coded
    if role == "action":
        _refuse_slips(table, column, coded)
    others = [str(label) for label in labels if label not in _BLANKS]
    if 1 < len(others) < len(labels) and isinstance(from_text(others)[0], int | float):
        blank = np.array([label in _BLANKS for label in labels])
        table.refuse(blank[codes], column, "among numbers stands for a missing value")
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        return Coded(codes, list(map(int, labels)))
    return coded


def _refuse_slips(table: Table, column: int, actions: Coded) -> None:
    """Refuse one action typed in two ways, which would split its data."""
    first: dict[str, Label] = {}
    for code, label in enumerate(actions.labels):
        other = first.setdefault(word := loosely(label), label)
        if len(word) > 2 and spelling(other) != spelling(label):
            message = f"differs from {other!r} by a slip; write them alike"
            table.refuse(actions.codes == code, column, message)


def _without_blanks(state: Coded, next_state: Coded) -> Coded:
    """Treat R's or SQL's word for a missing value as missing, unless a step starts there."""
    blanks = _BLANKS.intersection(next_state.labels).difference(state.labels)
    if not blanks:
        return next_state
    kept = np.array([label not in blanks for label in next_state.labels])
    codes = renumbered(next_state.codes, np.where(kept, kept.cumsum() - 1, -1))
    return Coded(codes, [label for label in next_state.labels if label not in blanks])
