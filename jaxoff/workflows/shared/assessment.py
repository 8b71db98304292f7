"""An analysis of a log with its policies' names, and the errors that need the log's labels."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.blocks import Tallied, padded
from jaxoff.data.episodes import cut_off
from jaxoff.estimators.transitions import sample_mean
from jaxoff.intervals.analysis import Analysis, Interval, analyse
from jaxoff.intervals.fit import Fit
from jaxoff.intervals.missing import traps
from jaxoff.intervals.problem import Problem, Settings
from jaxoff.intervals.resamples import resampler
from jaxoff.logs.log import Log
from jaxoff.runtime import workflow_settings
from jaxoff.runtime.chunks import DEFAULT_MEMORY, map_chunks
from jaxoff.verdicts.confounding import Outcomes, outcomes
from jaxoff.verdicts.verdict import Question, Tests, Verdict, judge
from jaxoff.workflows.shared.options import Options
from jaxoff.workflows.shared.shifted import check_logger, is_shifted, target_of

LOGGED = "logged"


class Judged:
    """Named policies with a verdict on one log. The logged behavior's name is last, as `LOGGED`."""

    log: Log
    names: tuple[str, ...]
    verdict: Verdict
    options: Options

    @property
    def confidence(self) -> float:
        return self.options.confidence

    @property
    def behavior_ends(self) -> bool:
        """Whether the logged behavior has a value in the model. At discount 1 it may have none."""
        return bool(np.isfinite(self.verdict.analysis.estimate(len(self.names) - 1)[0]))

    def question(self, name: str, baseline: str | None = None) -> Question:
        """Ask for a policy's value, or its paired gain over another policy or over `LOGGED`."""
        index, other = self._index(name), None if baseline is None else self._index(baseline)
        if LOGGED in (name, baseline) and not self.behavior_ends:
            raise ValueError("at discount 1 the logged behavior never ends in the fitted model")
        question = self.verdict.about(index, other, self.options.confidence)
        checks.require(
            np.isfinite(question.model.stderr), f"the standard error of {name!r} overflows"
        )
        return question

    def interval(self, name: str, baseline: str | None = None) -> Interval:
        """Return the answer to that question."""
        return self.question(name, baseline).answer()

    def confounded(self, question: Question, strength: float, side: int) -> float:
        """Return one end of a value or a gain under hidden confounding of this strength."""
        raise ValueError("confounding is for a table of states")

    def _index(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"no policy is named {name!r}; there are {list(self.names)}")
        return self.names.index(name)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assessment(Judged):
    """Named policies fitted to a table. Arrays over states may have spare rows beyond the log's.

    Attributes:
        log: The log.
        data: Its episodes and counts, as they were analysed.
        names: The policies' names.
        verdict: Their analysis, with the checks on its model.
        options: The options.
    """

    log: Log
    data: Tallied
    names: tuple[str, ...]
    verdict: Verdict[Analysis]
    options: Options

    @property
    def analysis(self) -> Analysis:
        return self.verdict.analysis

    def fit(self, name: str) -> Fit:
        """Return a policy's fit."""
        return self.analysis.fits[self._index(name)]

    def confounded(self, question: Question, strength: float, side: int) -> float:
        """Return one end of a value or a gain under hidden confounding of this strength."""
        with workflow_settings():
            return float(question.confounded(self._outcomes, strength, side))

    @functools.cached_property
    def _outcomes(self) -> Outcomes:
        return outcomes(self.data, self.analysis.problem)

    def within(self, horizon: int) -> "Assessment":
        """Return the same for a shorter horizon, with the same checks on the model."""
        data, tests = self.data, self.verdict.tests
        if not tests.refuted:  # The weighted estimates are then not needed.
            data = data._replace(
                episodes=dataclasses.replace(data.episodes, behavior_probability=None)
            )
        # The checked settings hold the return range of the full horizon, which covers this one's.
        settings = dataclasses.replace(self.analysis.problem.settings, horizon=horizon)
        with workflow_settings():
            analysis = analyse(data, [x.target for x in self.analysis.fits], settings)
            verdict = judge(data, analysis, discount_stops=discount_stops(self.log), tests=tests)
        return dataclasses.replace(self, verdict=verdict)


def check(log: Log, names: Sequence[str], analysis: Analysis, following: Collection[str]) -> None:
    """Raise if a policy has no value, or reaches a state that it omits and is not `following`."""
    for name, fit in zip(names, analysis.fits[:-1], strict=True):
        who = "the policy" if len(names) == 1 else f"the policy {name!r}"
        if name not in following:
            _refuse_gaps(log, fit, who)
        _refuse_failure(log, analysis.problem, fit, who)
    refuse_survival(log, analysis.problem.settings)


def _refuse_gaps(log: Log, fit: Fit, who: str) -> None:
    occupancy = fit.reached.sum(axis=1) * fit.target.logged
    if (states := np.flatnonzero(occupancy > 0)).size:
        worst = states[np.argsort(-occupancy[states], kind="stable")[:5]]
        more = f" and {len(states) - 5:,} more" if len(states) > 5 else ""
        raise ValueError(
            f"{who} reaches states for which it gives no action: "
            f"{', '.join(repr(log.states[s]) for s in worst)}{more}. Add them, or pass "
            "follow_logged=True (--follow-logged) to act there as the log does"
        )


def _refuse_failure(log: Log, problem: Problem, fit: Fit, who: str) -> None:
    if has_value(fit):
        return
    problem.settings.model(problem.counts)  # If the estimator is at fault, this says how.
    found = jax.device_get(traps(problem, fit.target))
    trapped = np.flatnonzero(found.trapped & found.reached & ~fit.loops.pairs.any(axis=1))
    if problem.settings.horizon is not None or not trapped.size:
        raise ValueError(f"{who} has episodes too long, or returns too large, for float64")
    state = trapped[problem.steps.visits.sum(axis=1)[trapped].argmax()]
    raise ValueError(
        f"at discount 1 {who} has no value in the fitted model: the log shows no way for it to "
        f"end from state {log.states[state]!r}. Use a discount below 1, or a horizon"
    )


def has_value(fit: Fit) -> bool:
    """Tell whether a policy's model could be solved."""
    return bool(np.isfinite(fit.point.value + fit.low.value + fit.high.value))


def refuse_survival(log: Log, settings: Settings) -> None:
    """If only the end pays, and always the same, all policies are worth that in the long run."""
    episodes = log.episodes
    if settings.discount < 1 or settings.horizon is not None or settings.reward is not None:
        return
    cut, paid = cut_off(episodes), episodes.reward[episodes.terminated]
    if (
        cut.any()
        and paid.any()
        and np.ptp(paid) == 0
        and np.count_nonzero(episodes.reward) == len(paid)
    ):
        raise ValueError(
            f"{cut.mean():.1%} of the episodes were cut off, and all that ended earned "
            f"{paid[0]:g}. In the fitted model every episode ends that way sooner or later, "
            "whatever the policy. Ask what happens within so many steps: pass a horizon (--horizon)"
        )


def discount_stops(log: Log) -> bool:
    """Tell whether the discount stopped a log's episodes, as it does simulated ones."""
    return bool(log.episodes.stopped.any())


def tallied(log: Log, settings: Settings) -> Tallied:
    """Return a log's counts, padded so that logs of similar size share their compiled code."""
    data = Tallied(log.episodes, log.counts, log.cell)
    # Another estimator might spread mass over the spare states.
    return padded(data) if settings.estimator is sample_mean else data


def assess(
    log: Log,
    policies: Mapping[str, Float[np.ndarray, "S A"]],
    settings: Settings,
    options: Options,
    tests: Tests | None = None,
    following: Collection[str] = (),
) -> Assessment:
    """Analyse named policies and the logged behavior, `check` the result, and judge its model.

    The policies named in `following` may follow the log, whatever the options say.
    """
    shifts = any(map(is_shifted, policies.values()))
    if shifts and options.bootstrap:
        raise ValueError("a shifted policy has no bootstrap interval; leave bootstrap out")
    following = policies if options.follow_logged else following
    data, analysis = analysed(log, policies, settings, following)
    with workflow_settings():
        if options.bootstrap:
            resamples = _resamples(data, analysis, options.bootstrap, options.seed)
            analysis = dataclasses.replace(analysis, resamples=resamples)
        verdict = judge(data, analysis, discount_stops=discount_stops(log), tests=tests)
    if shifts:
        check_logger(log.episodes, verdict.tests)
    return Assessment(log, data, (*policies, LOGGED), verdict, options)


def analysed(
    log: Log,
    policies: Mapping[str, Float[np.ndarray, "S A"]],
    settings: Settings,
    following: Collection[str] = (),
) -> tuple[Tallied, Analysis]:
    """Analyse named policies and the logged behavior in float64, and `check` the result.

    A policy omits the states in which its row is 0, and acts as logged with what other rows lack.
    """
    if LOGGED in policies:
        raise ValueError(f"the name {LOGGED!r} stands for the logged behavior; choose another")
    tables = [*policies.values(), np.zeros(log.episodes.available.shape)]
    with workflow_settings():
        data = tallied(log, settings)
        analysis = analyse(data, [target_of(x, data.counts) for x in tables], settings)
        check(log, list(policies), analysis, following)
    return data, analysis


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
