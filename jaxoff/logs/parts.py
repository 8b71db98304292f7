"""Describes the parts of a state that are built from raw columns.

A description is text, such as `previous(bin(dose, 5, 10), 2)`. So it serves in Python, on the
command line, and as a column's heading in a saved policy.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxoff.data import checks

MAX_BINS = 10_000
_CALL = re.compile(r"(bin|quantiles|previous|step)\((.*)\)", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?\s*", re.IGNORECASE)


class Part(NamedTuple):
    """One part of a state.

    Attributes:
        column: The column that it comes from, or None for the step's number.
        edges: Where its bins meet, if it has bins.
        quantiles: The number of equally full bins, until their edges are known.
        lag: How many steps earlier the value is taken.
        cap: The step number that all later steps share.
    """

    column: str | None
    edges: tuple[float, ...] = ()
    quantiles: int = 0
    lag: int = 0
    cap: int | None = None

    @property
    def remembers(self) -> bool:
        """Whether it depends on the episode's earlier rows."""
        return self.column is None or self.lag > 0

    @property
    def name(self) -> str:
        """What results and rules call it."""
        before = "" if not self.lag else "previous_" if self.lag == 1 else f"previous_{self.lag}_"
        return before + ("step" if self.column is None else self.column)

    def __str__(self) -> str:
        text = f"step({self.cap or ''})" if self.column is None else self.column
        if self.edges:
            text = f"bin({text}, {', '.join(map(short, self.edges))})"
        if self.quantiles:
            text = f"quantiles({text}, {self.quantiles})"
        if self.lag:
            text = f"previous({text})" if self.lag == 1 else f"previous({text}, {self.lag})"
        return text


def short(x: float) -> str:
    """Write a number exactly, without a needless .0."""
    return repr(float(x) + 0.0).removesuffix(".0")


def parse(text: str) -> Part:
    """Read a description. Anything else is the name of a column."""
    if not (call := _CALL.fullmatch(text)):
        return Part(text)
    function, arguments, numbers = call[1], call[2].split(","), []
    while len(arguments) > (function != "step") and _NUMBER.fullmatch(arguments[-1]):
        numbers.append(float(arguments.pop()))
    inner, numbers = ",".join(arguments).strip(), numbers[::-1]
    if function == "step":
        return Part(text) if inner else Part(None, cap=_size(text, numbers, 1) if numbers else None)
    part = parse(inner)
    if function == "previous":
        if part.column is None:
            raise ValueError(f"{text} adds nothing to step()")
        return part._replace(lag=part.lag + _size(text, numbers or [1], 1))
    if function == "quantiles":
        return part._replace(quantiles=_size(text, numbers, 2))
    if not 0 < len(numbers) < MAX_BINS or not (np.diff([-np.inf, *numbers, np.inf]) > 0).all():
        raise ValueError(
            f"{text[:200]} needs from 1 to {MAX_BINS - 1:,} finite edges, in rising order"
        )
    return part._replace(edges=tuple(numbers))


def _size(text: str, numbers: list[float], least: int) -> int:
    if len(numbers) != 1 or numbers[0] % 1 or not least <= numbers[0] <= MAX_BINS:
        raise ValueError(f"{text} needs one whole number, from {least} to {MAX_BINS:,}")
    return int(numbers[0])


def binned(column: str, bins: int | Iterable[float]) -> str:
    """Describe a part of the state that is a numeric column in bins, for `columns={"state": ...}`.

    `bins` is the edges between the bins, each of which belongs to the bin above it. Or it is a
    number of bins, whose edges are then the column's quantiles.

    >>> jo.logs.binned("age", [40, 60])
    'bin(age, 40, 60)'
    """
    if not isinstance(bins, Iterable):
        return str(parse(f"quantiles({column}, {checks.whole_number('bins', bins, 2)})"))
    edges = checks.numeric("bins", list(bins))
    checks.require(~np.isnan(edges), "bins[{at}] is not a number")
    # The outer bins are open anyway.
    return str(parse(f"bin({', '.join([column, *map(short, edges[np.isfinite(edges)])])})"))


def previous(column: str, lag: int = 1) -> str:
    """Describe a part of the state that is a column's value, or its bin, `lag` steps earlier.

    "action" and "reward" stand for those columns, whatever their names. In an episode's first
    steps the part is "(none)".

    >>> jo.logs.previous(jo.logs.binned("dose", [5]), 2)
    'previous(bin(dose, 5), 2)'
    """
    return str(parse(f"previous({column}, {checks.whole_number('lag', lag, 1)})"))


def step_number(cap: int | None = None) -> str:
    """Describe a part of the state that counts the steps from 0, and stops counting at `cap`.

    >>> jo.logs.step_number(5)
    'step(5)'
    """
    return str(parse(f"step({checks.limit('cap', cap) or ''})"))
