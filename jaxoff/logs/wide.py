"""Reads a table with one row for each episode, as trials are stored."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxoff.logs import roles
from jaxoff.logs.assembly import check_options, from_steps
from jaxoff.logs.audit.tables import audit
from jaxoff.logs.labels import Coded, combine, compacted, encode, renumbered, unite, without
from jaxoff.logs.layouts import as_steps, with_copies
from jaxoff.logs.log import Log, Origin
from jaxoff.logs.parts import parse
from jaxoff.logs.reading import read_role
from jaxoff.logs.roles import Columns, Found, Given, read_labels
from jaxoff.logs.rows import Ends, Missing, RawRows
from jaxoff.logs.states import Values, constant, read_part
from jaxoff.logs.tables.column import Column
from jaxoff.logs.tables.sources import check_rows, check_source, open_table
from jaxoff.logs.tables.table import Table

STAGE = "stage"
_OF_STAGE = "state", "action", "reward", "behavior_probability"
_OF_EPISODE = "cluster", "count", "ignore"


def from_wide(
    table: Any,
    stages: Sequence[Columns],
    *,
    columns: Columns | None = None,
    ends: Ends = None,
    missing: Missing = "error",
    decimal: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Read a table with one row for each episode, and columns for each of its stages.

    A state has the part `stage`, which counts from 1, and a part for each column that any stage
    names as its state. That part is "(none)" in the other stages. An episode whose later actions
    are empty ends early, and its last step gets the rewards of the stages that it skips.

    Args:
        table: A file or a table, as in `read`.
        stages: For each stage, the column of its `action`, and optionally those of its `state`
            (which may be `binned`), its `reward` and its `behavior_probability`.
        columns: The columns of the roles `cluster`, `count` and `ignore`.
        ends: How an episode ended if it skips stages whose rewards are empty too: "terminated" if
            it was over, "truncated" if it was lost to follow-up.
        missing: As in `read`.
        decimal: As in `read`.
        encoding: As in `read`.

    >>> trial = dict(first=[0, 1], response=[1, 0], second=[1, 1], outcome=[7, 9])
    >>> stages = [dict(action="first"), dict(state="response", action="second", reward="outcome")]
    >>> jo.logs.from_wide(trial, stages).states
    ((stage=1, response='(none)'), (stage=2, response=0), (stage=2, response=1))
    """
    check_options(ends, missing)
    check_source(table)
    given, steps = _checked(columns, _OF_EPISODE, "columns"), _checked_stages(stages)
    wanted = [name for stage in steps for name in roles.wanted(stage)]
    with open_table(table, "the table", wanted, decimal, encoding) as source:
        check_rows(source, source.require(steps[0]["action"][0]))
        texts = dict.fromkeys(text for stage in steps for text in stage.get("state", ()))
        parts = {text: _read_part(source, text) for text in texts}
        rows = _unfolded(source, steps, parts, given)
        used = [parse(name).column for stage in steps for names in stage.values() for name in names]
        found = {role: list(map(source.require, names)) for role, names in given.items() if names}
        found["episode"] = [source.require(name) for name in used if name]
        audit(
            source, Found(found, []), {"step": [], **given}, rows := _ended(rows, len(steps), ends)
        )
        rows = with_copies(as_steps(rows, missing))
        log = from_steps(rows, "terminated")
    measured = {}
    for text, x in parts.items():
        if x.measured is not None:
            shown = np.array([text in stage.get("state", ()) for stage in steps])[log.episodes.step]
            measured[x.part.name] = np.where(shown, x.measured[rows.places], np.nan)
    headings = {"state": [STAGE, *(str(x.part) for x in parts.values())], "action": ["action"]}
    return log.described(headings, Origin(len(rows), measured=measured))


def _checked(columns: Any, allowed: Sequence[str], name: str) -> Given:
    if not isinstance(columns or {}, Mapping) or set(columns or {}) - set(allowed):
        raise ValueError(
            f"{name} is {columns!r}; expected a dict with the keys {', '.join(allowed)}"
        )
    if any(map(callable, (columns or {}).values())):
        raise TypeError(f"{name} takes names of columns")
    return roles.read_roles(columns)


def _checked_stages(stages: Sequence[Columns]) -> list[Given]:
    steps = [_checked(x, _OF_STAGE, f"stages[{i}]") for i, x in enumerate(stages)]
    if not steps or any(len(x.get("action", ())) != 1 for x in steps):
        raise ValueError("each stage needs one action column, as in stages=[{'action': 'A1'}, ...]")
    if not any(x.get("reward") for x in steps):
        raise ValueError(
            "no stage has a reward; name the outcome's column as the last one's reward"
        )
    if len({bool(x.get("behavior_probability")) for x in steps}) > 1:
        raise ValueError("behavior_probability must be given for every stage, or for none")
    return steps


def _read_part(table: Table, text: str) -> Values:
    part = parse(text)
    if part.remembers or part.name == STAGE:
        raise ValueError(
            f"{text!r} cannot be a stage's state; name an earlier stage's columns instead"
        )
    return read_part(Column(table, table.require(part.name)), part)


def _interleaved(columns: Sequence[Coded]) -> Coded:
    """Give each episode's stages consecutive rows, and one list of labels."""
    labels = functools.reduce(lambda known, x: unite(known, x.labels)[0], columns, ())
    codes = [renumbered(x.codes, unite(labels, x.labels)[2]) for x in columns]
    return Coded(np.stack(codes, axis=1).ravel(), labels)


def _unfolded(
    table: Table, steps: Sequence[Given], parts: Mapping[str, Values], given: Given
) -> RawRows:
    """Return a row for every stage of every episode."""

    def column(stage: Given, role: str) -> Column:
        return Column(table, table.require(stage[role][0]))

    actions = [read_labels(column(x, "action"), "action") for x in steps]
    size = len(actions[0].codes)
    episode, stage = np.indices((size, len(steps))).reshape(2, -1)

    def numbers(stage: Given, role: str) -> np.ndarray:
        return column(stage, role).numbers(complete=False) if stage.get(role) else np.zeros(size)

    values: dict[str, Any] = {
        role: np.stack([numbers(x, role) for x in steps], axis=1).ravel()
        for role in ("reward", "behavior_probability") if any(x.get(role) for x in steps)
    }  # fmt: skip
    for role in {"cluster", "count"} & {role for role, names in given.items() if names}:
        x = read_role(role, [Column(table, table.require(name)) for name in given[role]])[role]
        values[role] = x._replace(codes=x.codes[episode]) if role == "cluster" else x[episode]
    state = [
        _interleaved([x.now if text in s.get("state", ()) else constant(size) for s in steps])
        for text, x in parts.items()
    ]

    def error(role: str, row: int, message: str) -> ValueError:
        names = given.get(role) or dict.fromkeys(name for x in steps for name in x.get(role, ()))
        return table.error([table.require(parse(name).name) for name in names], row, message)

    action = _interleaved(actions)
    return RawRows(
        error, Coded(episode, range(size)), combine([encode(stage + 1), *state]),
        without(action, ["NA"]), origin=episode, **values,
    )  # fmt: skip


def _ended(rows: RawRows, num_stages: int, ends: Ends) -> RawRows:
    """Leave out the stages that an episode skips, and move their rewards to its last step."""
    acted, reward = (x.reshape(-1, num_stages) for x in (rows.action.codes >= 0, rows.reward))
    skipped = np.logical_and.accumulate(~acted[:, ::-1], axis=1)[:, ::-1]
    skipped[:, 0] = False
    last = ~skipped & np.roll(skipped, -1, axis=1)
    # The outcome is the reward of the last stage that has any.
    outcome = np.flatnonzero((reward != 0).any(axis=0))[-1:]
    lost = last & (skipped & np.isnan(reward))[:, outcome].any(axis=1, keepdims=True)
    if ends is None:
        problem = (
            "this episode stops early, without an outcome. Pass ends='terminated' if such episodes "
            "were over, or ends='truncated' if they were lost to follow-up"
        )
        rows.refuse(lost.ravel(), "reward", problem)
    moved = reward + last * np.nansum(np.where(skipped, reward, 0), axis=1, keepdims=True)
    rows = rows.changed(reward=moved.ravel(), truncated=lost.ravel() & (ends == "truncated"))
    rows = rows.taken(np.flatnonzero(~skipped.ravel()))
    return rows.changed(state=compacted(rows.state)[0])
