"""Applies a policy to new raw rows."""

import dataclasses
from typing import Any

import numpy as np

from jaxoff.logs import ordering, roles
from jaxoff.logs.assembly import assemble
from jaxoff.logs.audit.tables import audit
from jaxoff.logs.entries import state_headings
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log, Origin
from jaxoff.logs.policies import read_policies
from jaxoff.logs.reading import raw_rows
from jaxoff.logs.roles import Columns, Given
from jaxoff.logs.rows import RawRows, numbered
from jaxoff.logs.states import constant
from jaxoff.logs.tables.sources import check_source, is_table, open_table
from jaxoff.logs.tables.table import Table

_READ = "state", "episode", "step", "time", "ignore"


def decide(
    policy: Any,
    rows: Any,
    *,
    columns: Columns | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> list[dict[Label, float]]:
    """Return `{action: probability}` for each row, or `{}` where the policy is silent.

    A policy from `improve` is silent where it means "as logged".

    Args:
        policy: As in `read_policies`. A saved table's headings say how to build the state.
        rows: A file or a table, with the raw columns of the state. If that has a step number or
            earlier values, each episode's rows must be there from its start. Its last row needs no
            action.
        columns: As in `read`.
        decimal: As in `read`.
        encoding: As in `read`.

    >>> columns = {"state": jo.logs.binned("age", [60])}
    >>> jo.logs.decide({"[60, inf)": "treat"}, dict(age=[71, 35]), columns=columns)
    [{'treat': 1.0}, {}]
    """
    check_source(rows)
    given = roles.read_roles(columns)
    actions = given.get("action") or ["action"]
    if "state" not in given and is_table(policy):
        with open_table(
            policy, "the policy", ["action", "probability", *actions], decimal, encoding
        ) as table:
            taken = [x for x in map(table.find, ["action", *actions]) if x is not None]
            given["state"] = state_headings(table, taken)
    with open_table(rows, "the table", roles.wanted(given), decimal, encoding) as table:
        log = _as_decisions(table, given, actions)
    wider, [read] = read_policies(log, [policy], decimal=decimal, encoding=encoding)
    if read.share < 1:
        raise ValueError("a policy that acts as logged has no probabilities without its log")
    choices: list[dict[Label, float]] = [{} for _ in wider.states]
    for state, action, p in zip(read.state, read.action, read.probability.tolist(), strict=True):
        choices[state][wider.actions[action]] = p
    return [dict(choices[state]) for state in wider.episodes.state]


def _as_decisions(table: Table, given: Given, actions: list[str]) -> Log:
    """Return a log that has only each row's state, as an episode of its own."""
    parts = roles.state_parts(table, given)
    remembers = any(part.remembers for part in parts)
    # The log's other roles need not be there, so that one `columns` serves for both.
    needed = {role: given[role] for role in _READ[: None if remembers else 1] if role in given}
    found = roles.locate(table, needed | {"state": list(map(str, parts))}, ["state"])
    kept = {x: found.columns[x] for x in _READ[: None if remembers else 1] if x in found.columns}
    found = found._replace(columns=kept)
    rows, states = raw_rows(table, found)
    if remembers:
        if "episode" not in found.columns and "episode" not in given:
            raise ValueError(f"{table.lacks('episode')}; {ordering.EPISODE_HINT}")
        rows = audit(table, found, {**given, "cluster": [], "count": []}, ordering.in_order(rows))
        if rows.counted and rows.step is not None:
            late = rows.first & (rows.step > 1) & (rows.step < ordering.CLOCK_FROM)
            problem = "the state needs the episode's rows from its start. If this is a clock, pass "
            rows.refuse(late, "step", problem + "it as columns={'time': ...}")
        states, rows = states.remembering(ordering.without_gaps(rows, "error"))
        rows = rows.taken(np.argsort(rows.places))
    rows.refuse(rows.state.codes < 0, "state", "the value is missing")
    single = RawRows(
        rows.error, numbered(np.ones(len(rows), bool)), rows.state, constant(len(rows)), rows.reward
    )
    origin = Origin(len(rows), measured=states.measured(rows))
    log = assemble(single, "truncated").described({"state": states.headings}, origin)
    return dataclasses.replace(log, columns={"state": states.headings, "action": actions})
