"""A policy as a few conditions on named columns, and the `jaxoff-rule` file that stores one."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxoff.logs.features import Feature, FeatureRows, read_feature
from jaxoff.logs.labels import Label, encode, match, plain
from jaxoff.logs.rules import read_actions
from jaxoff.logs.tables.column import Column
from jaxoff.logs.tables.sources import check_rows, check_source, open_table

FORMAT, VERSION = "jaxoff-rule", 1
MAX_BYTES = 2**24
_NUMERIC = "<=", ">", "> or missing"
_TESTS = (*_NUMERIC, "is", "is not", "is missing", "is present")
_THRESHOLDS, _LEVELS = 32, 32


class Condition(NamedTuple):
    """A test of one column. A missing number is neither "<=" nor ">" any `value`."""

    column: str
    test: str
    value: Label = None

    def holds(self, feature: Feature) -> Bool[np.ndarray, " P"]:
        """Mark the rows that meet it."""
        values, levels = feature
        if self.test in ("is missing", "is present"):
            return feature.missing == (self.test == "is missing")
        if self.test in ("is", "is not"):
            codes, labels = encode(values) if levels is None else (values, levels)
            found = (codes == match(labels, [self.value])[0]) & (codes >= 0)
            return found == (self.test == "is")
        if levels:
            raise ValueError(f"the rule tests {self}, but {self.column!r} holds {levels[0]!r}")
        values = values if levels is None else np.full(len(values), np.nan)
        low = values <= self.value
        return low if self.test == "<=" else values > self.value if self.test == ">" else ~low

    def opposite(self, feature: Feature) -> "Condition":
        """Return the condition that the other rows of this column meet."""
        above = "> or missing" if feature.missing.any() else ">"
        return self._replace(
            test={"<=": above, "is": "is not", "is missing": "is present"}[self.test]
        )

    def __str__(self) -> str:
        name = self.column if self.column.isprintable() else repr(self.column)
        if self.test in _NUMERIC:
            sign, _, rest = self.test.partition(" ")
            return f"{name} {sign} {self.value:.12g} {rest}".rstrip()
        return f"{name} {self.test}" + ("" if self.value is None else f" {self.value!r}")


def candidates(columns: Mapping[str, Feature]) -> Iterator[Condition]:
    """Yield the conditions worth trying: round numbers near the quantiles, and common levels."""
    for name, feature in columns.items():
        known = feature.values[~feature.missing]
        if feature.missing.any():
            yield Condition(name, "is missing")
        if feature.levels is not None:
            common = np.argsort(-np.bincount(known), kind="stable")[:_LEVELS]
            yield from (Condition(name, "is", feature.levels[i]) for i in common)
        elif len(known):
            edges = np.unique(
                np.quantile(known, np.linspace(0, 1, _THRESHOLDS + 1), method="lower")
            )
            yield from (Condition(name, "<=", _round(*x)) for x in itertools.pairwise(edges))


def _round(low: float, high: float) -> float:
    """Return a number from `low` on, and below `high`, with as few digits as possible."""
    places = -int(np.floor(np.log10(high - low)))
    rounded = (round(float(np.ceil(low * 10.0**x) / 10.0**x), x) for x in (places - 1, places))
    return next((x + 0.0 for x in rounded if low <= x < high), float(low))


def tightest(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """Drop the conditions on a tree's path that later ones imply."""
    path = list(conditions)

    def implied(first: Condition, later: Condition) -> bool:
        same_side = first.test in _NUMERIC and first.test[0] == later.test[0]
        return first.column == later.column and (same_side or later.test == "is")

    return tuple(x for i, x in enumerate(path) if not any(implied(x, y) for y in path[i + 1 :]))


def described(conditions: Iterable[Condition]) -> str:
    """Put conditions into words."""
    return " and ".join(map(str, conditions)) or "anywhere"


class Case(NamedTuple):
    """An action, for the rows that meet all of some conditions."""

    conditions: tuple[Condition, ...]
    action: Label


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """A policy that takes the action of the first case that holds, and otherwise acts as logged.

    `jo.improve` finds one if it is given `features`, and `jo.evaluate` takes it as a policy.

    >>> text = '''{"format": "jaxoff-rule", "version": 1,
    ...     "cases": [{"if": [["age", ">", 60]], "then": "treat"}]}'''
    >>> rule = jo.logs.Rule.from_json(text)
    >>> rule
    age > 60: 'treat'
    otherwise: as logged
    >>> rule.decide({"age": [45, 70]})
    [{}, {'treat': 1.0}]
    """

    cases: tuple[Case, ...]

    def __call__(self, rows: Mapping[str, Any]) -> dict[Label, np.ndarray]:
        """Return each action's probability in each row, given `{column: array}`."""
        chosen = self.chosen({name: _feature(rows, name) for name in self.columns})
        actions = dict.fromkeys(x.action for x in self.cases)
        own = {a: [i for i, x in enumerate(self.cases) if x.action == a] for a in actions}
        return {a: 1.0 * np.isin(chosen, cases) for a, cases in own.items()}

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return list(dict.fromkeys(x.column for case in self.cases for x in case.conditions))

    def chosen(self, columns: Mapping[str, Feature]) -> Int[np.ndarray, " *P"]:
        """Return the number of each row's case, or -1. Without any condition, there is no axis."""
        chosen = np.array(-1)
        for number, case in reversed(list(enumerate(self.cases))):
            holds = np.all([x.holds(columns[x.column]) for x in case.conditions], axis=0)
            chosen = np.where(holds, number, chosen)
        return chosen

    def decide(
        self, rows: Any, *, decimal: str | None = None, encoding: str | None = None
    ) -> list[dict[Label, float]]:
        """Return `{action: 1.0}` for each row of a file or a table, or `{}` for "as logged"."""
        check_source(rows)
        with open_table(rows, "the rows", self.columns, decimal, encoding) as table:
            check_rows(table, 0)
            columns = {x: read_feature(Column(table, table.require(x))) for x in self.columns}
            chosen = np.broadcast_to(self.chosen(columns), Column(table, 0).size())
        return [{} if i < 0 else {self.cases[i].action: 1.0} for i in chosen.tolist()]

    def to_json(self) -> str:
        """Return the text of its file."""
        cases = [{"if": x.conditions, "then": x.action} for x in self.cases]
        lines = ",".join(f"\n  {json.dumps(x, allow_nan=False)}" for x in cases)
        return f'{{"format": "{FORMAT}", "version": {VERSION}, "cases": [{lines}\n]}}\n'

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "the text") -> "Rule":
        """Read what `to_json` wrote."""
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is no JSON: {error}") from None
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError(f'{name} is no rule: it lacks "format": "{FORMAT}"')
        if data.get("version") != VERSION:
            raise ValueError(
                f"{name} has version {data.get('version')!r} of its format, and this jaxoff reads "
                f"version {VERSION}"
            )
        if not isinstance(data.get("cases"), list):
            raise ValueError(f'{name} lacks its list of "cases"')
        return cls(tuple(_case(x, f"{name}, case {i + 1}") for i, x in enumerate(data["cases"])))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Rule":
        """Read a file that `Improvement.save` wrote."""
        if os.path.getsize(path) > MAX_BYTES:
            raise ValueError(f"{path} is too large for a rule; the limit is {MAX_BYTES:,} bytes")
        return cls.from_json(Path(path).read_bytes(), os.fspath(path))

    def __bool__(self) -> bool:
        return bool(self.cases)

    def __repr__(self) -> str:
        lines = [f"{described(x.conditions)}: {x.action!r}" for x in self.cases]
        return "\n".join([*lines, "otherwise: as logged"])


def _case(data: Any, place: str) -> Case:
    if not (
        isinstance(data, dict) and isinstance(data.get("if"), list) and data.get("then") is not None
    ):
        raise ValueError(f'{place}: expected {{"if": [conditions], "then": action}}, got {data!r}')
    for x in data["if"]:
        if not (isinstance(x, list) and len(x) == 3 and isinstance(x[0], str) and x[1] in _TESTS):
            raise ValueError(f"{place}: expected [column, one of {_TESTS}, value], got {x!r}")
        if x[1] in _NUMERIC and not (type(x[2]) in (int, float) and x[2] == x[2]):
            raise ValueError(f"{place}: {x[1]!r} needs a number, got {x[2]!r}")
    return Case(tuple(Condition(*plain(x)) for x in data["if"]), plain(data["then"]))


def _feature(rows: Mapping[str, Any], name: str) -> Feature:
    if isinstance(rows, FeatureRows) and name in rows:
        return rows.columns[name]
    values = np.asarray(rows[name])
    if values.dtype.kind in "iuf":
        return Feature(values.astype(np.float64))
    return Feature(*read_actions(values, len(values)))
