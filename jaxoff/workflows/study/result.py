"""A study's estimates, and summaries of them with their Monte Carlo errors."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.runtime.arrays import rounding
from jaxoff.workflows.shared.result import json_data
from jaxoff.workflows.study.table import QUANTILES, describe

Summary = Any  # A float, or an array over the study's axes.
Tail = Literal["performances", "achieved", "regrets", "errors"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of `jo.study`.

    Arrays have shape [behaviors, discounts, episode counts, estimators, datasets], without the
    axis of an argument that was not a list. Summaries reduce the last axis and leave failed
    datasets out; each `_stderr` is the standard error due to the finite number of datasets.
    `truth`, `optimum` and `baseline` have the axes of behaviors and discounts, and for a family of
    problems that of datasets. Without any of these they are floats.

    Attributes:
        truth: The target's exact value.
        num_episodes: The episode count or counts.
        estimator: The estimator's name, or their names.
        told: What the estimators were told of the "reward" and of the "initial" distribution.
        estimates: NaN where a dataset's model could not be solved.
        missed: Whether a dataset shows no outcome of some pair that the target can use.
        truths: What each estimate is an estimate of. It is `truth`, unless the method chose a
            policy, or can only see the steps up to the step limit.
        optimum: The best value that any policy has, if some method chose a policy.
        achieved: The true value of each chosen policy.
        lower: The lower end of each interval, if some method gave them.
        upper: The upper end.
        baseline: The behavior's value, if some method chose a policy. NaN if it has none.
        behaviors: The names of the behaviors, if the study swept over them.
        discounts: The discounts, if it swept over them.
    """

    truth: Summary
    num_episodes: int | tuple[int, ...]
    estimator: str | tuple[str, ...]
    told: Mapping[str, str]
    estimates: Float[np.ndarray, "*settings D"]
    missed: Bool[np.ndarray, "*settings D"]
    truths: Float[np.ndarray, "*settings D"]
    optimum: Summary | None
    achieved: Float[np.ndarray, "*settings D"] | None
    lower: Float[np.ndarray, "*settings D"] | None
    upper: Float[np.ndarray, "*settings D"] | None
    baseline: Summary | None = None
    behaviors: tuple[str, ...] | None = None
    discounts: tuple[float, ...] | None = None

    @property
    def num_datasets(self) -> int:
        return self.estimates.shape[-1]

    @property
    def errors(self) -> Float[np.ndarray, "*settings D"]:
        """Estimate minus truth."""
        return self.estimates - self.truths

    @property
    def num_failed(self) -> Summary:
        """How many datasets gave no estimate."""
        return np.isnan(self.estimates).sum(axis=-1)

    @property
    def missed_share(self) -> Summary:
        """The share of datasets that missed a pair that the target can use."""
        return self.missed.mean(axis=-1)

    @property
    def bias(self) -> Summary:
        """The mean error."""
        return _over(self.errors, np.mean)

    @property
    def bias_stderr(self) -> Summary:
        return _over(self.errors, _stderr, least=2)

    @property
    def rmse(self) -> Summary:
        """The root mean squared error."""
        return np.sqrt(_over(self.errors**2, np.mean))

    @property
    def rmse_stderr(self) -> Summary:
        rmse = self.rmse
        return _over(self.errors**2, _stderr, least=2) / (2 * np.where(rmse > 0, rmse, 1))

    @property
    def regrets(self) -> Float[np.ndarray, "*settings D"]:
        """The optimum minus the true value of each chosen policy."""
        if self.optimum is None or self.achieved is None:
            raise ValueError("no estimator of this study chose a policy")
        return self._beside_datasets(self.optimum) - self.achieved

    def _beside_datasets(self, values: Summary) -> np.ndarray:
        """Give exact values the axes that they lack, so that they broadcast against `estimates`."""
        swept = (self.behaviors is not None) + (self.discounts is not None)
        between = [1] * (self.estimates.ndim - swept - 1)
        return np.reshape(values, (*self.estimates.shape[:swept], *between, -1))

    @property
    def regret(self) -> Summary:
        """The mean regret."""
        return _over(self.regrets, np.mean)

    @property
    def regret_stderr(self) -> Summary:
        return _over(self.regrets, _stderr, least=2)

    @property
    def performances(self) -> Float[np.ndarray, "*settings D"]:
        """Each chosen policy's true value, on a scale from 0 for the behavior to 1 for the optimum.

        It is NaN where the behavior is itself optimal, or has no value.
        """
        regrets = self.regrets
        if self.baseline is None:
            raise ValueError("this study's file lacks the behavior's value; repeat its call")
        optimum, baseline = map(self._beside_datasets, (self.optimum, self.baseline))
        room = optimum - baseline
        return 1 - regrets / np.where(room > rounding(abs(optimum) + abs(baseline)), room, np.nan)

    @property
    def performance(self) -> Summary:
        """The mean of `performances`."""
        return _over(self.performances, np.mean)

    @property
    def performance_stderr(self) -> Summary:
        return _over(self.performances, _stderr, least=2)

    def cvar(self, level: float, of: Tail = "performances") -> Summary:
        """Return the mean over the worst share `level` of the datasets, such as 0.01.

        The worst have the lowest "performances" or "achieved" values, or the largest "regrets" or
        absolute "errors". A dataset on the edge of that share counts in part.
        """
        losses, sign = self._losses(level, of)
        return sign * _over(losses, lambda x: _tail_terms(x, level).mean())

    def cvar_stderr(self, level: float, of: Tail = "performances") -> Summary:
        """Return its standard error, which needs some tens of datasets in the tail."""
        losses, _ = self._losses(level, of)
        least = max(2, int(1 / level) + 1) if level < 1 else 2
        return _over(losses, lambda x: _stderr(_tail_terms(x, level)), least)

    def _losses(self, level: float, of: Tail) -> tuple[np.ndarray, int]:
        checks.scalar("level", level, 0, 1, "(]")
        checks.one_of("of", of, *get_args(Tail))
        if of == "errors":
            return np.abs(self.errors), 1
        regrets = self.regrets  # This raises unless a policy was chosen.
        return (regrets, 1) if of == "regrets" else (-getattr(self, of), -1)

    @property
    def coverage(self) -> Summary:
        """The share of intervals that hold the truth."""
        return _over(self._intervals()[0], np.mean)

    @property
    def coverage_stderr(self) -> Summary:
        return _over(self._intervals()[0], _stderr, least=2)

    @property
    def width(self) -> Summary:
        """The intervals' mean width."""
        return _over(self._intervals()[1], np.mean)

    @property
    def width_stderr(self) -> Summary:
        return _over(self._intervals()[1], _stderr, least=2)

    def _intervals(self) -> tuple[np.ndarray, np.ndarray]:
        if self.lower is None or self.upper is None:
            raise ValueError("no estimator of this study gave an interval")
        widths = self.upper - self.lower
        held = (self.lower <= self.truths) & (self.truths <= self.upper)
        return np.where(np.isnan(widths + self.truths), np.nan, held), widths

    def quantile(self, level: float) -> Summary:
        """Return a quantile of the estimates."""
        return _over(self.estimates, lambda x: np.quantile(x, level))

    def quantile_stderr(self, level: float) -> Summary:
        """Return its standard error, from the order statistics around it (Woodruff, 1952)."""

        def stderr(x: np.ndarray) -> float:
            spread = np.sqrt(level * (1 - level) / len(x))
            low, high = max(level - 2 * spread, 0), min(level + 2 * spread, 1)
            return np.ptp(np.quantile(x, [low, high])) * spread / (high - low) if spread else np.nan

        return _over(self.estimates, stderr, least=2)

    def error_quantile(self, level: float) -> Summary:
        """Return the absolute error that this share of the datasets stays within."""
        return _over(np.abs(self.errors), lambda x: np.quantile(x, level))

    def rows(self) -> list[dict[str, Any]]:
        """Return one record for each entry of a summary, as `pandas.DataFrame` reads."""
        columns = {name: np.ravel(x).tolist() for name, x in self._summaries().items()}
        axes = {"behavior": self.behaviors, "discount": self.discounts}
        given = axes | {"num_episodes": self.num_episodes, "estimator": self.estimator}
        labels = {name: np.ravel(x).tolist() for name, x in given.items() if x is not None}
        return [
            dict(zip(labels, setting, strict=True)) | {key: x[i] for key, x in columns.items()}
            for i, setting in enumerate(itertools.product(*labels.values()))
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and summaries as JSON data, with None for NaN."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        named = {"num_datasets": self.num_datasets} | self._summaries() | fields
        return {name: json_data(x) for name, x in named.items() if x is not None}

    def _measures(self) -> list[str]:
        chosen = [] if self.achieved is None else ["regret"]
        chosen += [] if self.baseline is None else ["performance"]
        return ["bias", "rmse", *chosen, *([] if self.lower is None else ["coverage", "width"])]

    def _summaries(self) -> dict[str, Summary]:
        names = [name + suffix for name in self._measures() for suffix in ("", "_stderr")]
        summaries = {name: getattr(self, name) for name in [*names, "missed_share", "num_failed"]}
        for level in QUANTILES:
            summaries[f"quantile_{level:g}"] = self.quantile(level)
            summaries[f"quantile_{level:g}_stderr"] = self.quantile_stderr(level)
        return summaries

    def __repr__(self) -> str:
        notes = "".join(self._other_truths())
        return describe(self._title(), self.told, self.rows(), self._measures()) + notes

    @property
    def _is_family(self) -> bool:
        return np.ndim(self.truth) > (self.behaviors is not None) + (self.discounts is not None)

    def _title(self) -> str:
        datasets = f"estimated from {self.num_datasets:,} datasets"
        if self._is_family:
            return f"True values {datasets}, each of a new problem"
        truths = np.reshape(self.truth, (-1, len(self.discounts or [0])))[0]
        return f"True value{'s' * (len(truths) > 1)} {_listed(truths)}, {datasets}"

    def _other_truths(self) -> Iterator[str]:
        names = np.ravel(self.estimator)
        shape = -1, len(names), self.num_datasets
        others = (self.truths != self._beside_datasets(self.truth)) & ~np.isnan(self.truths)
        chosen = np.zeros_like(others) if self.achieved is None else np.isfinite(self.achieved)
        for i, name in enumerate(names):
            if chosen.reshape(shape)[:, i].any():
                yield f"\n{name} is compared with the true value of the policy that it chose."
            elif others.reshape(shape)[:, i].any():
                truths = np.unique(self.truths.reshape(shape)[:, i])
                value = f", {_listed(truths)}" if len(truths) == 1 else ""
                yield f"\n{name} estimates the value within the step limit{value}."


def _over(x: np.ndarray, statistic: Callable[[np.ndarray], Any], least: int = 1) -> Summary:
    """Apply a statistic to the datasets that did not fail."""

    def one(row: np.ndarray) -> float:
        kept = row[~np.isnan(row)]
        return float(statistic(kept)) if len(kept) >= least else np.nan

    return np.apply_along_axis(one, -1, x)[()]


def _stderr(x: np.ndarray) -> float:
    return x.std(ddof=1) / np.sqrt(len(x)) if np.isfinite(x).all() else np.nan


def _tail_terms(losses: np.ndarray, level: float) -> np.ndarray:
    """Return q + max(loss - q, 0) / level, whose mean is the CVaR (Rockafellar and Uryasev, 2000).

    q is the quantile at 1 - level. The mean is least there, so q's error adds nothing to its own.
    """
    edge = np.quantile(losses, 1 - level, method="inverted_cdf")
    return edge + np.maximum(losses - edge, 0) / level


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{x:.6g}" for x in values)
