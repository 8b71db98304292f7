"""A study's estimates, and summaries of them with their Monte Carlo errors."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.workflows.shared.result import json_data, text_table

Summary = Any  # A float, or an array over the study's episode counts and estimators.
_QUANTILES = (0.05, 0.5, 0.95)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of `jo.study`.

    Arrays have shape [episode counts, estimators, datasets], without the axis of an argument
    that was not a list. Summaries reduce the last axis and leave failed datasets out; each
    `_stderr` is the standard error due to the finite number of datasets.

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
    """

    truth: float
    num_episodes: int | tuple[int, ...]
    estimator: str | tuple[str, ...]
    told: Mapping[str, str]
    estimates: Float[np.ndarray, "*settings D"]
    missed: Bool[np.ndarray, "*settings D"]
    truths: Float[np.ndarray, "*settings D"]
    optimum: float | None
    achieved: Float[np.ndarray, "*settings D"] | None
    lower: Float[np.ndarray, "*settings D"] | None
    upper: Float[np.ndarray, "*settings D"] | None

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
        return self.optimum - self.achieved

    @property
    def regret(self) -> Summary:
        """The mean regret."""
        return _over(self.regrets, np.mean)

    @property
    def regret_stderr(self) -> Summary:
        return _over(self.regrets, _stderr, least=2)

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
        """Return one record for each episode count and estimator, as `pandas.DataFrame` reads."""
        columns = {name: np.ravel(x).tolist() for name, x in self._summaries().items()}
        settings = itertools.product(
            np.ravel(self.num_episodes).tolist(), np.ravel(self.estimator).tolist()
        )
        return [
            {"num_episodes": size, "estimator": name} | {key: x[i] for key, x in columns.items()}
            for i, (size, name) in enumerate(settings)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and summaries as JSON data, with None for NaN."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        named = {"num_datasets": self.num_datasets} | self._summaries() | fields
        return {name: json_data(x) for name, x in named.items() if x is not None}

    def _measures(self) -> list[str]:
        chosen = [] if self.achieved is None else ["regret"]
        return ["bias", "rmse", *chosen, *([] if self.lower is None else ["coverage", "width"])]

    def _summaries(self) -> dict[str, Summary]:
        names = [name + suffix for name in self._measures() for suffix in ("", "_stderr")]
        summaries = {name: getattr(self, name) for name in [*names, "missed_share", "num_failed"]}
        for level in _QUANTILES:
            summaries[f"quantile_{level:g}"] = self.quantile(level)
            summaries[f"quantile_{level:g}_stderr"] = self.quantile_stderr(level)
        return summaries

    def __repr__(self) -> str:
        rows = [
            {
                "episodes": f"{row['num_episodes']:,}",
                "estimator": row["estimator"],
                **{name: _with_error(row, name) for name in self._measures()},
                **{f"{q:.0%}": _with_error(row, f"quantile_{q:g}") for q in _QUANTILES},
                "missed": f"{row['missed_share']:.1%}",
                "failed": f"{row['num_failed']:,}",
            }
            for row in self.rows()
        ]
        return (
            f"True value {self.truth:.6g}, estimated from {self.num_datasets:,} datasets\n"
            f"Rewards: {self.told['reward']}. Start distribution: {self.told['initial']}.\n\n"
            f"{text_table(rows)}\n\n"
            "Brackets: Monte Carlo standard error. 5%, 50%, 95%: quantiles of the estimates.\n"
            "missed: datasets that lack a pair the target uses. failed: unsolvable, and left out."
            + "".join(self._other_truths())
        )

    def _other_truths(self) -> list[str]:
        names = np.ravel(self.estimator)
        truths = self.truths.reshape(-1, len(names) * self.num_datasets)[0].reshape(len(names), -1)
        regrets = [row.get("regret", np.nan) for row in self.rows()]
        return [
            f"\n{name} is compared with the true value of the policy that it chose."
            if np.isfinite(regret)
            else f"\n{name} estimates the value within the step limit, {truth[0]:.6g}."
            for name, truth, regret in zip(names, truths, regrets, strict=False)
            if np.isfinite(regret) or (truth[0] == truth).all() & (truth[0] != self.truth)
        ]


class Head(NamedTuple):
    """The fields of a `Study` that do not run over its datasets."""

    truth: float
    num_episodes: int | tuple[int, ...]
    estimator: str | tuple[str, ...]
    optimum: float | None = None


def told(settings: Mapping[str, Any]) -> dict[str, str]:
    """Describe what the estimators of a study with these settings were told."""
    known = (
        "known for each outcome" if settings.get("outcome_reward") else "mean known for each pair"
    )
    return {
        "reward": "estimated" if settings.get("estimate_reward") else known,
        "initial": "estimated" if settings.get("estimate_initial") else "known",
    }


def assemble(
    head: Head, known: Mapping[str, str], scores: Mapping[str, np.ndarray | None]
) -> Study:
    """Build a study from [datasets, episode counts in increasing order, estimators] arrays."""
    rows = np.searchsorted(np.unique(head.num_episodes), head.num_episodes)
    columns = 0 if isinstance(head.estimator, str) else slice(None)
    fields: dict[str, Any] = {
        name: None if x is None else np.moveaxis(x[..., columns], 0, -1)[rows]
        for name, x in scores.items()
    }
    return Study(**head._asdict(), told=known, **fields)


def _over(x: np.ndarray, statistic: Callable[[np.ndarray], Any], least: int = 1) -> Summary:
    """Apply a statistic to the datasets that did not fail."""

    def one(row: np.ndarray) -> float:
        kept = row[~np.isnan(row)]
        return float(statistic(kept)) if len(kept) >= least else np.nan

    return np.apply_along_axis(one, -1, x)[()]


def _stderr(x: np.ndarray) -> float:
    return x.std(ddof=1) / np.sqrt(len(x)) if np.isfinite(x).all() else np.nan


def _with_error(row: dict[str, Any], name: str) -> str:
    """Show a number down to the first digit of its standard error."""
    number, error = row[name], row[name + "_stderr"]
    if not error > 0:
        return "-" if np.isnan(number) else f"{number:.4g}"
    digits = np.floor(np.log10(max(abs(number), error))) - np.floor(np.log10(error)) + 1
    return f"{number:#.{int(np.clip(digits, 2, 10))}g} ({error:.1g})"
