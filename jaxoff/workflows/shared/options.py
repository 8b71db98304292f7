"""The options that the workflows on a log share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxoff.data import checks
from jaxoff.data.episodes import Episodes
from jaxoff.estimators.model import check_estimator
from jaxoff.estimators.transitions import Estimator, sample_mean
from jaxoff.estimators.unseen import RULES, Unseen
from jaxoff.intervals.problem import Settings, read_range
from jaxoff.logs.log import Log
from jaxoff.logs.reading import read
from jaxoff.logs.roles import Columns
from jaxoff.logs.rows import Ends, Missing
from jaxoff.logs.side_information import Inputs, read_inputs
from jaxoff.verdicts.api import read_strength

MAX_RESAMPLES, MAX_POINTS = 10**6, 1000
Range = tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `jo.evaluate` besides the log and the policy, in the user's labels."""

    discount: float | None
    confidence: float
    reward_range: Range
    return_range: Range
    features: Any = None
    horizon: int | None = None
    reward: Any = None
    initial: Any = None
    follow_logged: bool = False
    estimator: Estimator = sample_mean
    unseen: Unseen = "pooled"
    confounding: float | None = None
    curve: int = 0
    independent: bool = True
    in_order: bool = False
    bootstrap: int = 0
    seed: int = 0
    columns: Columns | None = None
    ends: Ends = None
    missing: Missing = "error"
    decimal: str | None = None
    encoding: str | None = None
    narrow: bool = True  # Not the user's: whether a large log's states may number their actions.

    def checked(self) -> Self:
        """Check whatever can be checked before a long log is read."""
        discount = self.discount
        if discount is not None:
            discount = float(checks.discount_factor(discount, np.True_))
        read_range("reward_range", self.reward_range, np.dtype(np.float64))
        read_range("return_range", self.return_range, np.dtype(np.float64))
        check_estimator(self.estimator)
        checks.one_of("unseen", self.unseen, *RULES)
        strength = None if self.confounding is None else float(read_strength(self.confounding))
        return dataclasses.replace(
            self,
            confounding=strength,
            curve=_num_points(self.curve, self.horizon),
            discount=discount,
            confidence=checks.confidence_level(self.confidence),
            horizon=checks.limit("horizon", self.horizon),
            bootstrap=_num_resamples(self.bootstrap),
            seed=checks.whole_number("seed", self.seed, 0),
        )

    @property
    def reading(self) -> dict[str, Any]:
        """The options of `jo.logs.read`."""
        return {x: getattr(self, x) for x in ("columns", "ends", "missing", "decimal", "encoding")}

    def with_features(self, source: Any) -> Log | None:
        """Read a log that has features, or is asked for them. Otherwise return None."""
        if self.features is None and not (isinstance(source, Log) and source.features):
            return None
        return read(source, features=self.features, **self.reading)

    def read(
        self, source: Any, policies: Sequence[Any], behavior: Any = None
    ) -> tuple[Inputs, Settings]:
        """Read a log and policies, and put the settings in the log's indices."""
        # Another estimator may rely on an action's having one index in every state.
        narrow = self.narrow and self.estimator is sample_mean
        given = self.reward, self.initial, behavior, narrow
        inputs = read_inputs(source, policies, *given, **self.reading)
        discount = settled(self.discount, inputs.log.episodes)
        return inputs, self.settings(discount, inputs.reward, inputs.initial)

    def settings(self, discount: float, reward: Any, initial: Any) -> Settings:
        """Return the settings of an analysis, given arrays for the rewards and the start."""
        return Settings(
            discount=discount,
            reward=reward,
            initial=initial,
            reward_range=self.reward_range,
            return_range=self.return_range,
            horizon=self.horizon,
            estimator=self.estimator,
            unseen=self.unseen,
        )


def _num_resamples(bootstrap: object) -> int:
    """Read the number of bootstrap resamples. True means 1,000."""
    if isinstance(bootstrap, bool) or bootstrap in (0, None):
        return 1000 if bootstrap else 0
    number = checks.whole_number("bootstrap", bootstrap, 20)
    if number > MAX_RESAMPLES:
        raise ValueError(f"bootstrap is {number:,}, and the limit is {MAX_RESAMPLES:,}")
    return number


def _num_points(curve: object, horizon: int | None) -> int:
    """Read the number of points on the curve. True means 20."""
    if curve in (0, None):
        return 0
    if horizon is None:
        raise ValueError("a curve needs the horizon (--horizon) up to which it is to run")
    number = 20 if curve is True else checks.whole_number("curve", curve, 1)
    if number > MAX_POINTS:
        raise ValueError(f"curve is {number:,}, and the limit is {MAX_POINTS:,} points")
    return number


def settled(discount: float | None, episodes: Episodes) -> float:
    """Return the given discount. Only a one-step problem, which gets 0, can do without one."""
    if discount is not None:
        return discount
    # An episode that was joined after its start had earlier steps, even if it shows only one.
    single = (episodes.lengths <= 1) & (episodes.initial_state >= 0)
    if single.all() and episodes.terminated.all():
        return 0.0
    raise ValueError(
        "a discount is needed, since not every episode of this log is a single terminated step. "
        "Pass discount=1 (--discount 1) for the plain total of the rewards, or a number below 1, "
        "such as discount=0.95 (--discount 0.95), to count later rewards less"
    )
