"""What `evaluate` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxoff.logs.labels import Label
from jaxoff.workflows.shared.result import Result, Section, discounting, number, quoted, span

_LISTED = 5


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A value or a paired difference, with its standard error and approximate interval."""

    value: float
    stderr: float
    interval: tuple[float, float]

    def cells(self) -> dict[str, str]:
        """Return it as a row of text."""
        value, interval = number(self.value, self.stderr), span(self.interval, self.stderr)
        return {"value": value, "stderr": number(self.stderr, self.stderr), "interval": interval}

    def record(self) -> dict[str, float]:
        """Return it as a row of numbers."""
        lower, upper = self.interval
        return {"value": self.value, "stderr": self.stderr, "lower": lower, "upper": upper}


@dataclasses.dataclass(frozen=True)
class Weighted:
    """An importance-sampling estimate. A single episode or cluster gives no standard error."""

    value: float
    stderr: float | None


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
        completed: The same with each cut episode finished by the model, which `fitted` should
            match. None if episodes were cut short of a horizon.
        stderr: The standard error of `completed`, if there are two episodes or clusters.
        cut_share: The share of episodes that were cut off.
    """

    fitted: float
    observed: float
    completed: float | None
    stderr: float | None
    cut_share: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """A policy's value, how sure it is, and what to be wary of.

    Attributes:
        value: The model-based estimate, with unseen pairs filled by `unseen_rule`.
        stderr: Its standard error.
        interval: The approximate interval, widened for whatever unseen pairs may be worth.
        certified: The interval with a finite-sample guarantee, or None; `notes` says why.
        unseen_probability: The chance that an episode of the policy meets a pair that the log
            never shows. The discount counts as a chance of stopping first.
        unseen: The likeliest of those pairs.
        behavior: The value of the logged behavior, unless the model gives it none.
        gain: The paired difference, this policy less the logged behavior.
        importance: With logged probabilities, the "per_decision" and "doubly_robust" estimates.
        calibration: The logged behavior's fitted value against its observed return.
        dependence: The p-values of tests that outcomes do not depend on the "step", or on the
            "previous_state". None where the log is too small.
        variance_sources: The pairs that add most to the variance.
        notes: Warnings and explanations, in plain words.
        confidence: The level of each interval.
        discount: The discount, which is 0 for a one-step problem.
        horizon: The number of steps that count, if limited.
        estimator: The name of the transition estimator.
        unseen_rule: The rule that gave pairs without data their value.
        bootstrap: The number of resamples, or 0 for the delta method.
        num_episodes: The episodes in the log.
        num_steps: Their steps.
        num_clusters: The clusters, if the log has them.
        unused: How many rows could not be used, by reason.
        states: The labels of the log's states, and of any that the policy adds.
        actions: The same for actions.
        occupancy: [S, A], the policy's expected discounted uses of each pair in the fitted model.
        visits: [S, A], each pair's logged steps. These last four fields are not exported.
    """

    value: float
    stderr: float
    interval: tuple[float, float]
    certified: tuple[float, float] | None
    unseen_probability: float
    unseen: tuple[UnseenPair, ...]
    behavior: Quantity | None
    gain: Quantity | None
    importance: Mapping[str, Weighted]
    calibration: Calibration | None
    dependence: Mapping[str, float | None]
    variance_sources: tuple[VarianceSource, ...]
    notes: tuple[str, ...]
    confidence: float
    discount: float
    horizon: int | None
    estimator: str
    unseen_rule: str
    bootstrap: int
    num_episodes: int
    num_steps: int
    num_clusters: int | None
    unused: Mapping[str, int]
    states: tuple[Label, ...] = dataclasses.field(repr=False)
    actions: tuple[Label, ...] = dataclasses.field(repr=False)
    occupancy: Float[np.ndarray, "S A"] = dataclasses.field(repr=False)
    visits: Int[np.ndarray, "S A"] = dataclasses.field(repr=False)

    @property
    def estimate(self) -> Quantity:
        """The value, its standard error and its interval."""
        return Quantity(self.value, self.stderr, self.interval)

    def rows(self) -> list[dict[str, Any]]:
        """Return one record for each figure, as `pandas.DataFrame` reads. Labels are text."""
        rows: list[tuple[str, Mapping[str, Any]]] = [("value", self.estimate.record())]
        if self.certified is not None:
            rows.append(("certified", {"lower": self.certified[0], "upper": self.certified[1]}))
        named = {"behavior": self.behavior, "gain": self.gain}
        rows += [(name, x.record()) for name, x in named.items() if x is not None]
        rows += [(name, dataclasses.asdict(x)) for name, x in self.importance.items()]
        rows.append(("unseen_probability", {"value": self.unseen_probability}))
        rows += [("unseen", _labelled(x, x.probability)) for x in self.unseen]
        rows += [("variance_share", _labelled(x, x.share)) for x in self.variance_sources]
        rows += [(f"p_{name}", {"value": p}) for name, p in self.dependence.items()]
        blank = dict.fromkeys(("state", "action", "value", "stderr", "lower", "upper"))
        return [{"quantity": name, **blank, **row, "discount": self.discount} for name, row in rows]

    def setting(self) -> str:
        """Describe the log and the options."""
        clusters = "" if self.num_clusters is None else f" in {self.num_clusters:,} clusters"
        horizon = "" if self.horizon is None else f", horizon {self.horizon:,}"
        method = f"{self.bootstrap:,} bootstrap resamples" if self.bootstrap else "the delta method"
        chosen = f" Estimator {quoted(self.estimator)}." * (self.estimator != "sample_mean")
        chosen += f" Unseen pairs: {self.unseen_rule}." * (self.unseen_rule != "pooled")
        return (
            f"{self.num_episodes:,} episodes{clusters}, {self.num_steps:,} steps. "
            f"{discounting(self.discount)}{horizon}. "
            f"{100 * self.confidence:.12g}% intervals by {method}.{chosen}"
        )

    def sections(self) -> list[Section]:
        """Return the headings, each with its table or its sentences."""
        unseen = [
            {**_named(x), "probability": f"{x.probability:.3g}"} for x in self.unseen[:_LISTED]
        ]
        sources = [
            {**_named(x), "steps": f"{x.steps:,}", "share": f"{x.share:.1%}"}
            for x in self.variance_sources[:_LISTED]
        ]
        chance = f"Chance of meeting a pair that the log never shows: {self.unseen_probability:.3g}"
        return [
            Section(self.setting(), self._estimates()),
            Section(chance, unseen),
            *([Section("Largest sources of variance", sources)] if sources else []),
            Section("Checks on the model", lines=self._checks()),
            *([Section("Notes", lines=self.notes)] if self.notes else []),
        ]

    def _estimates(self) -> list[dict[str, str]]:
        rows = {"policy": self.estimate.cells()}
        if self.certified is not None:
            rows["policy, certified"] = {"interval": span(self.certified, self.stderr)}
        for name, x in self.importance.items():
            cells = {"value": number(x.value, x.stderr)}
            cells["stderr"] = "" if x.stderr is None else number(x.stderr, x.stderr)
            rows["policy, " + name.replace("_", " ")] = cells
        if self.behavior is not None and self.gain is not None:
            rows |= {"logged behavior": self.behavior.cells(), "gain over it": self.gain.cells()}
        blank = dict.fromkeys(("value", "stderr", "interval"), "")
        return [{"": name, **blank, **row} for name, row in rows.items()]

    def _checks(self) -> list[str]:
        tests = (
            f"on the {name.replace('_', ' ')}, "
            + ("too few steps" if p is None else f"p = {p:.2g}")
            for name, p in self.dependence.items()
        )
        lines = [f"Dependence of outcomes {'; '.join(tests)}."]
        if (check := self.calibration) is not None:
            fitted, observed = (number(x, check.stderr) for x in (check.fitted, check.observed))
            line = f"Logged behavior: fitted value {fitted}, observed return {observed}"
            if check.cut_share > 0:
                line += f" with {check.cut_share:.1%} of episodes cut off"
                if check.completed is not None:
                    line += f", or {number(check.completed, check.stderr)} if the model ends them"
            lines.insert(0, line + ".")
        return lines


def _named(pair: UnseenPair | VarianceSource) -> dict[str, str]:
    return {"state": quoted(pair.state), "action": quoted(pair.action)}


def _labelled(pair: UnseenPair | VarianceSource, value: float) -> dict[str, Any]:
    return {"state": str(pair.state), "action": str(pair.action), "value": value}
