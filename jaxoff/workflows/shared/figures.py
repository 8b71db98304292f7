"""The parts of a report: estimates with their intervals, and the pairs that it lists."""

import dataclasses
import math

from jaxoff.intervals.analysis import Interval
from jaxoff.logs.labels import Label
from jaxoff.workflows.shared.result import number, span


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A value or a paired difference, with its standard error and approximate interval."""

    value: float
    stderr: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, found: Interval) -> "Quantity":
        """Return a kernel's interval as plain numbers."""
        return cls(
            float(found.value), float(found.stderr), (float(found.lower), float(found.upper))
        )

    def cells(self) -> dict[str, str]:
        """Return it as a row of text."""
        # An estimate can show no spread although its interval has a width.
        width = self.interval[1] - self.interval[0]
        error = width / 4 if self.stderr < 1e-6 * width < math.inf else self.stderr
        value, stderr = (number(x, error) for x in (self.value, self.stderr))
        return {"value": value, "stderr": stderr, "interval": span(self.interval, error)}

    def record(self) -> dict[str, float]:
        """Return it as a row of numbers."""
        lower, upper = self.interval
        return {"value": self.value, "stderr": self.stderr, "lower": lower, "upper": upper}


@dataclasses.dataclass(frozen=True)
class Weighted:
    """An estimate that reweights the log's steps, and so assumes less than the model does.

    Attributes:
        value: The estimate.
        stderr: Its standard error. A single episode or cluster gives none.
        interval: Its approximate interval, if it has a standard error.
        gain: Its paired gain over the logged behavior, likewise.
        effective_size: The number of equally weighted episodes that it is worth.
        beyond: The discounted chance that an episode goes where the estimate cannot follow it.
    """

    value: float
    stderr: float | None
    interval: tuple[float, float] | None
    gain: Quantity | None
    effective_size: float
    beyond: float

    def cells(self) -> dict[str, str]:
        """Return it as a row of text."""
        if self.stderr is None or self.interval is None:
            row = {"value": number(self.value, None), "stderr": "", "interval": ""}
        else:
            row = Quantity(self.value, self.stderr, self.interval).cells()
        gain = self.gain and f"{self.gain.cells()['value']} {self.gain.cells()['interval']}"
        return row | {"gain": gain or "", "effective episodes": f"{self.effective_size:,.0f}"}

    def record(self) -> dict[str, float | None]:
        """Return it as a row of numbers."""
        lower, upper = self.interval or (None, None)
        return {"value": self.value, "stderr": self.stderr, "lower": lower, "upper": upper}


@dataclasses.dataclass(frozen=True)
class CurvePoint:
    """A policy's value within a horizon, and what the logged behavior was seen to earn in it."""

    horizon: int
    estimate: Quantity
    observed: float | None


@dataclasses.dataclass(frozen=True)
class UnseenPair:
    """A pair without data, and the probability that it is the first such that an episode meets."""

    state: Label
    action: Label
    probability: float


@dataclasses.dataclass(frozen=True)
class VarianceSource:
    """A pair, its number of logged steps, and its share of the variance."""

    state: Label
    action: Label
    steps: int
    share: float


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The logged behavior's value in the model, against what its episodes earned.

    Attributes:
        fitted: The model's value, from the logged starts.
        observed: The mean discounted return, as far as each episode goes.
        completed: The same if each cut episode goes on as others did from its step and state, which
            `fitted` should match. For survival, that is Kaplan and Meier's estimate. The model
            finishes an episode that no other outlasts.
        stderr: The standard error of `completed`, if there are two episodes or clusters.
        cut_share: The share of episodes that were cut off.
    """

    fitted: float
    observed: float
    completed: float | None
    stderr: float | None
    cut_share: float
