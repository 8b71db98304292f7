"""Values and paired differences of policies on a log, in the log's indices."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxoff.data import checks
from jaxoff.data.episodes import Episodes
from jaxoff.intervals.assembly import Interval, assemble, percentiles, sandwich
from jaxoff.intervals.clusters import Scores, Weights, locate, scores
from jaxoff.intervals.fits import Fit, fit
from jaxoff.intervals.loops import release
from jaxoff.intervals.problem import Problem, pose
from jaxoff.intervals.ranges import episode_returns, step_discount
from jaxoff.intervals.resampling import prepare, resample
from jaxoff.logs.log import Log
from jaxoff.runtime import workflow_settings
from jaxoff.runtime.chunks import DEFAULT_MEMORY, map_chunks
from jaxoff.runtime.distinct import take
from jaxoff.solvers.checked import traps
from jaxoff.workflows.shared.blocks import Index, grown, map_blocks, padded_counts

LOGGED = "logged"
MAX_RESAMPLES = 10**6
Policies: TypeAlias = Mapping[str, Float[np.ndarray, "S A"]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """Policies fitted to one log. Arrays over states may have spare rows beyond the log's.

    Attributes:
        problem: The counts and their model.
        cell: Each step's flat cell among them.
        fits: Each policy's fit by name, with the logged behavior's last, under `LOGGED`.
        scores: Each cluster's part of their errors.
        resamples: Their values in each bootstrap resample, if any were asked for.
        returns: Each episode's return, as far as it goes.
        dependent: Whether the log has clusters.
        confidence: The level of the intervals.
    """

    problem: Problem
    cell: Int[np.ndarray, " T"]
    fits: Mapping[str, Fit]
    scores: Scores
    resamples: Float[np.ndarray, "M B"] | None
    returns: Float[np.ndarray, " N"]
    dependent: bool
    confidence: float

    @property
    def behavior_ends(self) -> bool:
        """Whether the logged behavior has a value in the model. At discount 1 it may have none."""
        return bool(np.isfinite(self.fits[LOGGED].point.value))

    def interval(self, name: str, baseline: str | None = None) -> Interval:
        """Return a policy's value, or its paired gain over another policy or over `LOGGED`."""
        for each in (name, baseline or name):
            if each not in self.fits:
                raise ValueError(f"no policy is named {each!r}; there are {list(self.fits)}")
        if LOGGED in (name, baseline) and not self.behavior_ends:
            raise ValueError("at discount 1 the logged behavior never ends in the fitted model")
        first, other = self.fits[name], None if baseline is None else self.fits[baseline]
        point = first.point if other is None else first.point - other.point
        signs = np.array([(x == name) - (x == baseline) for x in self.fits])

        def contrast(rows: np.ndarray) -> np.ndarray:
            return sum((signs[i] * rows[i] for i in np.flatnonzero(signs)), np.zeros(rows.shape[1]))

        rest = contrast(self.scores.sums), self.scores, self.dependent, self.confidence
        if self.resamples is None:
            spread = sandwich(self.problem, point.terms, *rest)
        else:
            errors = contrast(self.resamples) - point.value * signs.any()
            spread = percentiles(self.problem, point.terms, errors, *rest)
        interval = assemble(self.problem, first, other, spread, self.confidence)
        checks.require(np.isfinite(interval.stderr), f"the standard error of {name!r} overflows")
        return interval


def assess(
    log: Log,
    policies: Policies,
    discount: float,
    *,
    confidence: float = 0.95,
    follow_logged: bool = False,
    bootstrap: int = 0,
    seed: int = 0,
    **known: Any,
) -> Assessment:
    """Fit named [S, A] policies and the logged behavior, in float64. A row of zeros is omitted.

    `known` holds `horizon`, `reward_range`, `return_range`, and arrays `reward` and `initial`.
    It raises if a policy cannot be solved, or reaches a state that it omits unless it is to
    `follow_logged` behavior there.
    """
    confidence, resamples = checks.confidence_level(confidence), read_resamples(bootstrap)
    if LOGGED in policies:
        raise ValueError(f"the name {LOGGED!r} stands for the logged behavior; choose another")
    with workflow_settings():
        problem, cell = _posed(log, discount, known)
        tables = {name: grown(x, problem.counts.num_states) for name, x in policies.items()}
        tables[LOGGED] = np.zeros(problem.model.available.shape)
        omitted = {name: ~table.any(axis=1) for name, table in tables.items()}
        returns = _returns(log.episodes, problem)
        seen = np.array([returns.min(), returns.max()])
        fits = {name: fit(problem, tables[name], omitted[name], seen) for name in tables}
        for name in policies:
            who = "the policy" if len(policies) == 1 else f"the policy {name!r}"
            if not follow_logged:
                _refuse_gaps(log, fits[name].reached.sum(axis=1) * omitted[name], who)
            _refuse_failure(log, problem, fits[name], who)
        summed = _scores(log, cell, problem, list(fits.values()))
        values = None
        if resamples:
            values = _resamples(log, cell, problem, list(fits.values()), resamples, seed)
    dependent = log.episodes.cluster is not None
    return Assessment(problem, cell, fits, summed, values, returns, dependent, confidence)


def read_resamples(bootstrap: object) -> int:
    """Read the number of bootstrap resamples. True means 1,000."""
    if isinstance(bootstrap, bool) or bootstrap in (0, None):
        return 1000 if bootstrap else 0
    number = checks.whole_number("bootstrap", bootstrap, 20)
    if number > MAX_RESAMPLES:
        raise ValueError(f"bootstrap is {number:,}, and the limit is {MAX_RESAMPLES:,}")
    return number


def _posed(log: Log, discount: float, known: dict[str, Any]) -> tuple[Problem, np.ndarray]:
    """Return the padded problem, and each step's flat cell in it."""
    counts, place = padded_counts(log.counts)
    given = (name for name in ("reward", "initial") if known.get(name) is not None)
    arrays: dict[str, Any] = {
        name: grown(np.asarray(known[name], float), counts.num_states) for name in given
    }
    return pose(counts, discount, **known | arrays), take(place, log.cell)


def _returns(episodes: Episodes, problem: Problem) -> Float[np.ndarray, " N"]:
    settings = step_discount(problem.counts, problem.model.discount), problem.horizon
    return np.concatenate(map_blocks(lambda part, _: episode_returns(part, *settings), episodes))


def _refuse_gaps(log: Log, occupancy: Float[np.ndarray, " S"], who: str) -> None:
    states = np.flatnonzero(occupancy > 0)
    if states.size:
        worst = states[np.argsort(-occupancy[states], kind="stable")[:5]]
        more = f" and {len(states) - 5:,} more" if len(states) > 5 else ""
        raise ValueError(
            f"{who} reaches states for which it gives no action: "
            f"{', '.join(repr(log.states[s]) for s in worst)}{more}. Add them, or pass "
            "follow_logged=True (--follow-logged) to act there as the log does"
        )


def _refuse_failure(log: Log, problem: Problem, fitted: Fit, who: str) -> None:
    if np.isfinite(fitted.point.value + fitted.low.value + fitted.high.value):
        return
    model = release(problem.model, problem.counts, fitted.released)
    trapped = np.flatnonzero(traps(model, fitted.policy))
    if problem.horizon is not None or not trapped.size:
        raise ValueError(f"{who} has episodes too long, or returns too large, for float64")
    state = trapped[problem.counts.visits.sum(axis=1)[trapped].argmax()]
    raise ValueError(
        f"at discount 1 {who} has no value in the fitted model: the log shows no way for it to "
        f"end from state {log.states[state]!r}. Use a discount below 1, or a horizon"
    )


def _scores(log: Log, cell: np.ndarray, problem: Problem, fits: list[Fit]) -> Scores:
    weights = Weights.of(problem, [each.point.terms for each in fits])

    def run(part: Episodes, steps: Index) -> tuple[np.ndarray, np.ndarray]:
        found = scores(locate(part, cell[steps], problem), weights)
        return found.sums[:, : found.num_clusters], np.flatnonzero(found.lone)

    parts = zip(*map_blocks(run, log.episodes, by_cluster=True), strict=True)
    sums, alone = (np.concatenate(x, axis=-1) for x in parts)
    lone = np.zeros(len(weights.visits), bool)
    lone[alone] = True
    return Scores(sums, np.int64(sums.shape[1]), lone)


def _resamples(
    log: Log, cell: np.ndarray, problem: Problem, fits: list[Fit], number: int, seed: int
) -> Float[np.ndarray, "M B"]:
    shared = jax.device_put(prepare(problem, locate(log.episodes, cell, problem), fits))
    key, lanes = jax.random.key(seed), np.arange(shared.lanes, dtype=np.uint32)

    def run(batches: np.ndarray) -> Float[np.ndarray, "C L M"]:
        values = resample(key, (batches[:, None] * len(lanes) + lanes).ravel(), shared)
        return np.reshape(np.asarray(values), (len(batches), len(lanes), -1))

    size, batches = len(lanes) * shared.bytes_each, -(-number // len(lanes))
    memory = max(size, DEFAULT_MEMORY)
    values = map_chunks(run, batches, bytes_each=size, memory=memory, unit="batch")
    return values.reshape(-1, len(fits))[:number].T
