"""An analysis of a log with its policies' names, and the errors that need the log's labels."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.blocks import Tallied, padded
from jaxoff.estimators.transitions import sample_mean
from jaxoff.intervals.analysis import Analysis, Interval, analyse
from jaxoff.intervals.fit import Fit
from jaxoff.intervals.missing import traps
from jaxoff.intervals.problem import Settings, Target
from jaxoff.intervals.resamples import resampler
from jaxoff.logs.log import Log
from jaxoff.runtime import workflow_settings
from jaxoff.runtime.chunks import DEFAULT_MEMORY, map_chunks
from jaxoff.workflows.shared.options import Options

LOGGED = "logged"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """Named policies fitted to one log. Arrays over states may have spare rows beyond the log's.

    Attributes:
        log: The log.
        data: Its episodes and counts, as they were analysed.
        names: The policies' names, with the logged behavior's last, as `LOGGED`.
        analysis: Their analysis.
        confidence: The level of the intervals.
    """

    log: Log
    data: Tallied
    names: tuple[str, ...]
    analysis: Analysis
    confidence: float

    @property
    def behavior_ends(self) -> bool:
        """Whether the logged behavior has a value in the model. At discount 1 it may have none."""
        return bool(np.isfinite(self.fit(LOGGED).point.value))

    def fit(self, name: str) -> Fit:
        """Return a policy's fit."""
        return self.analysis.fits[self._index(name)]

    def interval(self, name: str, baseline: str | None = None) -> Interval:
        """Return a policy's value, or its paired gain over another policy or over `LOGGED`."""
        index, other = self._index(name), None if baseline is None else self._index(baseline)
        if LOGGED in (name, baseline) and not self.behavior_ends:
            raise ValueError("at discount 1 the logged behavior never ends in the fitted model")
        interval = self.analysis.interval(index, other, self.confidence)
        checks.require(np.isfinite(interval.stderr), f"the standard error of {name!r} overflows")
        return interval

    def _index(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"no policy is named {name!r}; there are {list(self.names)}")
        return self.names.index(name)

    def check(self, *, follow_logged: bool) -> None:
        """Raise if a policy has no value, or reaches a state that it omits without leave to."""
        for name in self.names[:-1]:
            who = "the policy" if len(self.names) == 2 else f"the policy {name!r}"
            if not follow_logged:
                self._refuse_gaps(self.fit(name), who)
            self._refuse_failure(self.fit(name), who)

    def _refuse_gaps(self, fit: Fit, who: str) -> None:
        occupancy = fit.reached.sum(axis=1) * fit.target.logged
        if (states := np.flatnonzero(occupancy > 0)).size:
            worst = states[np.argsort(-occupancy[states], kind="stable")[:5]]
            more = f" and {len(states) - 5:,} more" if len(states) > 5 else ""
            raise ValueError(
                f"{who} reaches states for which it gives no action: "
                f"{', '.join(repr(self.log.states[s]) for s in worst)}{more}. Add them, or pass "
                "follow_logged=True (--follow-logged) to act there as the log does"
            )

    def _refuse_failure(self, fit: Fit, who: str) -> None:
        if np.isfinite(fit.point.value + fit.low.value + fit.high.value):
            return
        problem = self.analysis.problem
        problem.settings.model(problem.counts)  # If the estimator is at fault, this says how.
        found = jax.device_get(traps(problem, fit.target))
        trapped = np.flatnonzero(found.trapped & found.reached & ~fit.loops.pairs.any(axis=1))
        if problem.settings.horizon is not None or not trapped.size:
            raise ValueError(f"{who} has episodes too long, or returns too large, for float64")
        state = trapped[problem.steps.visits.sum(axis=1)[trapped].argmax()]
        raise ValueError(
            f"at discount 1 {who} has no value in the fitted model: the log shows no way for it to "
            f"end from state {self.log.states[state]!r}. Use a discount below 1, or a horizon"
        )


def tallied(log: Log, settings: Settings) -> Tallied:
    """Return a log's counts, padded so that logs of similar size share their compiled code."""
    data = Tallied(log.episodes, log.counts, log.cell)
    # Another estimator might spread mass over the spare states.
    return padded(data) if settings.estimator is sample_mean else data


def assess(
    log: Log, policies: Mapping[str, Float[np.ndarray, "S A"]], settings: Settings, options: Options
) -> Assessment:
    """Analyse named policies and the logged behavior, in float64, and `check` the result.

    A policy omits the states in which its row is 0.
    """
    if LOGGED in policies:
        raise ValueError(f"the name {LOGGED!r} stands for the logged behavior; choose another")
    tables = [*policies.values(), np.zeros(log.episodes.available.shape)]
    with workflow_settings():
        data = tallied(log, settings)
        analysis = analyse(data, [Target.following_log(x) for x in tables], settings)
        assessment = Assessment(log, data, (*policies, LOGGED), analysis, options.confidence)
        assessment.check(follow_logged=options.follow_logged)
        if not options.bootstrap:
            return assessment
        resamples = _resamples(data, analysis, options.bootstrap, options.seed)
    return dataclasses.replace(
        assessment, analysis=dataclasses.replace(analysis, resamples=resamples)
    )


def _resamples(
    data: Tallied, analysis: Analysis, number: int, seed: int
) -> Float[np.ndarray, "M R"]:
    prepared, key = resampler(data, analysis), jax.random.key(seed)
    lanes = np.arange(prepared.lanes, dtype=np.uint32)

    def run(batches: np.ndarray) -> Float[np.ndarray, "C L M"]:
        values = prepared.run(key, (batches[:, None] * len(lanes) + lanes).ravel())
        return np.reshape(np.asarray(values), (len(batches), len(lanes), -1))

    size, batches = len(lanes) * prepared.bytes_each, -(-number // len(lanes))
    memory = max(size, DEFAULT_MEMORY)
    values = map_chunks(run, batches, bytes_each=size, memory=memory, unit="batch")
    return values.reshape(-1, len(analysis.fits))[:number].T
