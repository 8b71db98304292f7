"""What `evaluate` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxoff.logs.labelled import Slots
from jaxoff.logs.labels import Label
from jaxoff.logs.narrowing import widened
from jaxoff.workflows.shared.figures import (
    Calibration,
    CurvePoint,
    Quantity,
    UnseenPair,
    VarianceSource,
    Weighted,
)
from jaxoff.workflows.shared.result import Result, Section, discounting, number, quoted, span

_LISTED = 5
STRONGEST = 1000  # No stronger confounding than this is searched.
NAMES = {
    "per_decision": "per decision",
    "doubly_robust": "doubly robust",
    "step": "with the step",
    "history": "with the step and the one before",
}


class PairTables(NamedTuple):
    """A report's arrays over pairs, in the `slots` of a log whose states number their actions."""

    occupancy: Float[np.ndarray, "S K"]
    visits: Int[np.ndarray, "S K"]
    slots: Slots


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """A policy's value, how sure it is, and what to be wary of.

    Attributes:
        value: The estimate. It is the model's, unless the log refutes the model; see `basis`.
        stderr: Its standard error.
        interval: The approximate interval, widened for whatever unseen pairs may be worth.
        basis: What those rest on: "model", or if that is refuted "doubly_robust", "step" or
            "history". With "none" there is no verdict, and the interval holds any plausible value.
        verdict: Why the headline is not simply the model's, or None if it is.
        model: The model's own estimate, with unseen pairs filled by `unseen_rule`.
        unseen_width: The part of the interval's width that is due to what may be worth anything.
        certified: The interval with a finite-sample guarantee, or None; `notes` says why.
        unseen_probability: The chance that an episode of the policy meets a pair that the log
            never shows. The discount counts as a chance of stopping first.
        unseen: The likeliest of those pairs.
        behavior: The value of the logged behavior, unless the model gives it none.
        gain: The paired difference, this policy less the logged behavior. None without a policy.
        importance: With logged probabilities, the "per_decision" and "doubly_robust" estimates.
        alternatives: The estimates of the models with the "step" and the "history" in the state.
        confounding: The strength of hidden confounding that was asked about, if any.
        confounded: The interval of the value under that confounding.
        confounded_gain: The same for the gain.
        erasing_confounding: The least strength at which the gain's interval reaches down to 0.
        curve: The value by horizon, if it was asked for.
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
        pairs: What `occupancy` and `visits` are made from. These last three are not exported.
        features: The columns of the linear model, if there is one. Then `unseen` describes regions
            in them, and there are no `states`.
        bias_allowance: What that model adds to each side of its interval, for its basis's bias.
    """

    value: float
    stderr: float
    interval: tuple[float, float]
    basis: str
    verdict: str | None
    model: Quantity
    unseen_width: float
    certified: tuple[float, float] | None
    unseen_probability: float
    unseen: tuple[UnseenPair, ...]
    behavior: Quantity | None
    gain: Quantity | None
    importance: Mapping[str, Weighted]
    alternatives: Mapping[str, Weighted]
    confounding: float | None
    confounded: tuple[float, float] | None
    confounded_gain: tuple[float, float] | None
    erasing_confounding: float | None
    curve: tuple[CurvePoint, ...]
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
    pairs: PairTables = dataclasses.field(repr=False)
    features: tuple[str, ...] = ()
    bias_allowance: float = 0.0

    @property
    def occupancy(self) -> Float[np.ndarray, "S A"]:
        """The policy's expected discounted uses of each pair in the fitted model."""
        return widened(self.pairs.occupancy, self.pairs.slots, len(self.actions))

    @property
    def visits(self) -> Int[np.ndarray, "S A"]:
        """Each pair's logged steps."""
        return widened(self.pairs.visits, self.pairs.slots, len(self.actions))

    @property
    def estimate(self) -> Quantity:
        """The value, its standard error and its interval."""
        return Quantity(self.value, self.stderr, self.interval)

    def rows(self) -> list[dict[str, Any]]:
        """Return one record for each figure, as `pandas.DataFrame` reads. Labels are text."""
        rows: list[tuple[str, Mapping[str, Any]]] = [("value", self.estimate.record())]
        ends = {x: getattr(self, x) for x in ("certified", "confounded", "confounded_gain")}
        rows += [
            (name, {"lower": x[0], "upper": x[1]}) for name, x in ends.items() if x is not None
        ]
        others = {**self.importance, **self.alternatives}
        named = {"behavior": self.behavior, "gain": self.gain, "model": self.model, **others}
        named |= {f"{name}_gain": x.gain for name, x in others.items()}
        named |= {f"horizon_{x.horizon}": x.estimate for x in self.curve}
        rows += [(name, x.record()) for name, x in named.items() if x is not None]
        single = {f"{name}_effective_size": x.effective_size for name, x in others.items()}
        single |= {
            x: getattr(self, x)
            for x in ("erasing_confounding", "unseen_width", "unseen_probability")
        }
        rows += [(name, {"value": x}) for name, x in single.items() if x is not None]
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
        if self.features:
            allowance = number(self.bias_allowance, self.stderr)
            chosen = f" A model on features, with {allowance} allowed for its bias."
        return (
            f"{self.num_episodes:,} episodes{clusters}, {self.num_steps:,} steps. "
            f"{discounting(self.discount)}{horizon}. "
            f"{100 * self.confidence:.12g}% intervals by {method}.{chosen}"
        )

    def sections(self) -> list[Section]:
        """Return the headings, each with its table or its sentences."""
        unseen = [
            {
                **({"where": x.state, "action": quoted(x.action)} if self.features else _named(x)),
                "probability": f"{x.probability:.3g}",
            }
            for x in self.unseen[:_LISTED]
        ]
        sources = [
            {**_named(x), "steps": f"{x.steps:,}", "share": f"{x.share:.1%}"}
            for x in self.variance_sources[:_LISTED]
        ]
        chance = f"Chance of meeting a pair that the log never shows: {self.unseen_probability:.3g}"
        if 0 < self.unseen_width < np.inf and self.basis != "none":
            share = self.unseen_width / (self.interval[1] - self.interval[0])
            chance += f'. "Could be worth anything" makes up {share:.0%} of the interval\'s width'
        others = [
            {"": NAMES[name], **x.cells()}
            for name, x in {**self.importance, **self.alternatives}.items()
        ]
        curve = [
            {
                "horizon": f"{x.horizon:,}",
                **x.estimate.cells(),
                "logged, as observed": ""
                if x.observed is None
                else number(x.observed, x.estimate.stderr),
            }
            for x in self.curve
        ]
        return [
            *([Section(self.verdict)] if self.verdict else []),
            Section(self.setting(), self._estimates()),
            *([Section(self.erasure())] if self.erasing_confounding is not None else []),
            *([Section("Value by horizon", curve)] if curve else []),
            *([Section("Estimates that assume less", others)] if others else []),
            Section(chance, unseen),
            *([Section("Largest sources of variance", sources)] if sources else []),
            Section("Checks on the model", lines=self._checks()),
            *([Section("Notes", lines=self.notes)] if self.notes else []),
        ]

    def erasure(self) -> str:
        """Say how much hidden confounding the gain can bear."""
        strength = self.erasing_confounding
        if strength is None or strength == 1:
            return "The gain is not sure even without hidden confounding."
        if strength == np.inf:
            return f"No hidden confounding up to a factor of {STRONGEST:,} would erase the gain."
        return (
            f"A hidden cause that changes an action's odds by a factor of {strength:.3g} could "
            "erase the gain."
        )

    def _estimates(self) -> list[dict[str, str]]:
        who = "logged behavior" if self.behavior is not None and self.gain is None else "policy"
        rows, confounded = {who: self.estimate.cells()}, f"confounding {self.confounding or 1:g}"
        if self.basis == "none":
            rows[who] = {"interval": rows[who]["interval"]}
        if self.basis != "model":
            rows[f"{who}, in the refuted model"] = self.model.cells()
        for name, ends in ("certified", self.certified), (confounded, self.confounded):
            if ends is not None:
                rows[f"{who}, {name}"] = {"interval": span(ends, self.stderr)}
        if self.behavior is not None and self.gain is not None:
            gain = (
                self.gain.cells()
                if self.basis != "none"
                else {"interval": self.gain.cells()["interval"]}
            )
            rows |= {"logged behavior": self.behavior.cells(), "gain over it": gain}
            if self.confounded_gain is not None:
                rows[f"gain, {confounded}"] = {
                    "interval": span(self.confounded_gain, self.gain.stderr)
                }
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
                    line += (
                        f", or {number(check.completed, check.stderr)} if they go on as others did"
                    )
            lines.insert(0, line + ".")
        return lines


def _named(pair: UnseenPair | VarianceSource) -> dict[str, str]:
    return {"state": quoted(pair.state), "action": quoted(pair.action)}


def _labelled(pair: UnseenPair | VarianceSource, value: float) -> dict[str, Any]:
    return {"state": str(pair.state), "action": str(pair.action), "value": value}
