"""Finds the columns that play each role in a table, and reads their labels."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxoff.logs.labels import Coded, from_text, loosely, spelling, without
from jaxoff.logs.parts import Part, parse
from jaxoff.logs.tables.column import BLANKS, Column
from jaxoff.logs.tables.table import Table

Columns: TypeAlias = Mapping[str, str | Sequence[str] | Callable[[Any], Any] | None]
Given: TypeAlias = Mapping[str, list[str]]
_NAMED = (
    "episode", "state", "action", "reward", "step", "next_state", "terminated", "truncated",
    "behavior_probability", "cluster", "count",
)  # fmt: skip
ROLES = (*_NAMED, "time", "ignore")
_SEVERAL = ("episode", "state", "action", "next_state", "cluster", "ignore")
_TYPED_STATES, _RARE = 100, 20  # More states than this were not typed by hand.
_ROUNDED_ID = re.compile(r"[1-9]([.,][0-9]+)?[eE]\+(1[1-9]|[23][0-9])")


class Found(NamedTuple):
    """The positions of each role's columns, and the parts of the state."""

    columns: dict[str, list[int]]
    parts: list[Part]


def read_roles(columns: Columns | None) -> dict[str, list[str]]:
    """Check `columns`, and give each role a list of names. A function has no name."""
    given = {}
    for role, names in (columns or {}).items():
        if role not in ROLES:
            raise ValueError(
                f"columns has the key {role!r}; it maps roles to the source's names, and the "
                f"roles are {', '.join(ROLES)}"
            )
        group = names if isinstance(names, list | tuple) else [] if names is None else [names]
        if any(map(callable, group)) and not (role == "reward" and callable(names)):
            raise TypeError(f"{role} takes names of columns; only the reward may be a function")
        if len(group) > 1 and role not in _SEVERAL:
            raise ValueError(f"{role} takes one column, got {names!r}")
        given[role] = [str(name) for name in group if not callable(name)]
    if given.get("time") and given.get("step"):
        raise ValueError("columns names both a step and a time; one is enough to order the rows")
    return given


def wanted(given: Given) -> list[str]:
    """Return the names by which a header is recognised."""
    names = [name for group in given.values() for name in group]
    sources = [parse(name).column or "" for name in given.get("state", ())]
    return [name for name in (*_NAMED, *names, *sources) if name]


def with_features(table: Table, given: Given, features: Sequence[str]) -> dict[str, list[str]]:
    """Keep features out of the checks on other columns. With them, a log needs no state."""
    if not features:
        return dict(given)
    places = {table.require(name): name for name in features}
    for role in ("action", "reward", "terminated"):
        for name in given.get(role, [role]):
            if (place := table.find(name)) is not None and place in places:
                raise ValueError(
                    f"{places[place]!r} is the {role}, and cannot be a feature too: features are "
                    "what was known before the action"
                )
    onward = [x for name in features if table.find(x := f"next_{name}") is not None]
    own = table.find("state")
    lacks = "state" not in given and (own is None or own in places)
    stateless: dict[str, list[str]] = {"state": [], "next_state": []} if lacks else {}
    # The step may be a feature and still order the rows.
    ignored = [
        *given.get("ignore", ()),
        *(x for x in features if x != "step" or "step" in given),
        *onward,
    ]
    return stateless | dict(given) | {"ignore": ignored}


def locate(table: Table, given: Given, required: Sequence[str]) -> Found:
    """Find the columns that were given, and those that are named after a role."""
    # A name such as "count" that the user gave to another role does not play its own too.
    taken = {name for group in given.values() for name in group}
    taken |= {"step"} if given.get("time") else set()
    usual = {x: [x] for x in _NAMED if x not in taken or x in ("episode", "action", *required)}
    names, found, lacking = usual | dict(given), {}, {}
    parts = state_parts(table, given)
    names["state"] = [part.column for part in parts if part.column is not None]
    present = [part.column for part in parts if not part.remembers]
    if "next_state" not in given and "state" in given:
        own = [f"next_{name}" for name in present]
        if len(own) != 1 or table.find(own[0]) is not None:
            names["next_state"] = own
    for role, group in names.items():
        places = [place for name in group if (place := table.find(name)) is not None]
        if group and len(places) == len(group):
            found[role] = places
        elif group and (role in required or role in given):
            lacking[role] = next(name for name in group if table.find(name) is None)
    if lacking:
        raise ValueError(
            f"{table.lacks(*lacking.values())}. Give its own names with "
            f"columns={{{', '.join(f'{role!r}: ...' for role in lacking)}}} "
            f"(--columns {' '.join(f'{role}=...' for role in lacking)})"
        )
    if len(found.get("next_state", present)) != len(present):
        raise ValueError("state and next_state must have the same number of columns")
    parts = [x._replace(column=x.column and table.header[table.require(x.column)]) for x in parts]
    if len({x.name for x in parts}) < len(parts):
        raise ValueError(f"two parts of the state have one name: {[x.name for x in parts]}")
    return Found(found, parts)


def state_parts(table: Table, given: Given) -> list[Part]:
    """Read the descriptions of the state. An earlier "action" or "reward" is that role's column."""
    parts = [Part(x) if x in table.header else parse(x) for x in given.get("state", ["state"])]
    own = {role: given[role][0] for role in ("action", "reward") if len(given.get(role, ())) == 1}
    return [x._replace(column=own[x.column]) if x.lag and x.column in own else x for x in parts]


def read_labels(column: Column, role: str) -> Coded:
    """Read labels, and refuse those that a program has damaged on the way into a text file."""
    codes, labels = coded = column.labels(complete=False)
    if column.index not in column.table.untyped or not labels or isinstance(labels[0], int):
        return coded
    rounded = [_ROUNDED_ID.fullmatch(str(label)) is not None for label in labels]
    message = "looks like a long id that was rounded, and so may have met another; export it again"
    column.refuse(np.append(rounded, False)[codes], message)
    if role == "action":
        _refuse_slips(column, coded)
    elif role == "state" and len(labels) <= _TYPED_STATES:
        _refuse_slips(column, coded, rare=True)
    others = [str(label) for label in labels if label not in BLANKS]
    if 1 < len(others) < len(labels) and isinstance(from_text(others)[0], int | float):
        codes, labels = without(coded, BLANKS).codes, from_text(others)
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        labels = list(map(int, labels))
    return Coded(codes, labels)


def _refuse_slips(column: Column, coded: Coded, *, rare: bool = False) -> None:
    """Refuse one label typed in two ways, which would split its data.

    Case and dots can tell states apart, as on a board. So with `rare`, there must be just one such
    pair, of which one is far less common.
    """
    (codes, labels), first, pairs = coded, dict[str, int](), []
    for code, label in enumerate(labels):
        other = first.setdefault(word := loosely(label), code)
        if len(word) > 2 and spelling(labels[other]) != spelling(label):
            pairs.append((code, other))
    if not pairs or (rare and len(pairs) > 1):
        return
    steps = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    slip, usual = sorted(pairs[0], key=steps.__getitem__)
    if not rare or _RARE * steps[slip] <= steps[usual]:
        column.refuse(codes == slip, f"differs from {labels[usual]!r} by a slip; write them alike")
