"""Runs a problem through `jo.study`. This needs `jax.config.update("jax_enable_x64", True)`.

A study passes a method nothing of our own, and numbers in its closure would be compiled in. So
the methods fetch them by a callback, and only one study can run at a time.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

import jaxoff as jo
from experiments.calibration.problems import Distortion, Problem, Setting
from experiments.calibration.summaries import CONFIDENCE, advice_summary, interval_summary

BASELINES = {"value": None, "gain": "logged"}
ADVISERS = {
    "improve": jo.methods.safe_improvement(CONFIDENCE),
    "improve 50%": jo.methods.safe_improvement(0.5),
    **{f"SPIBB {n}": jo.methods.baseline_bootstrapping(n) for n in (3, 10, 30)},
}


class _Inputs(NamedTuple):
    mdp: jo.MDP
    distort: Distortion
    ranges: dict[str, np.ndarray]


_running: list[_Inputs] = []


def intervals(
    problem: Problem, num_datasets: int, bootstrap: int = 0
) -> dict[str, dict[str, float]]:
    """Summarise the intervals of the target's value, and of its gain over the logged behavior."""
    static = problem.options.get("horizon"), problem.distort.clustered, bootstrap
    result = _study(problem, [_interval(name, *static) for name in BASELINES], num_datasets)
    value = problem.value(problem.target)
    truths = value, value - problem.value(problem.behavior)
    columns = zip(truths, result.estimates, result.lower, result.upper, strict=True)
    return {name: interval_summary(*x) for name, x in zip(BASELINES, columns, strict=True)}


def verdicts(problem: Problem, num_datasets: int) -> dict[str, dict[str, float]]:
    """Return the share of logs whose headline leaves the model, although the model is right."""
    method = _verdict(problem.options.get("horizon"), problem.distort.clustered)
    return {"verdict": {"alarm": np.nanmean(_study(problem, [method], num_datasets).estimates)}}


def advice(problem: Problem, num_datasets: int) -> dict[str, dict[str, float]]:
    """Summarise the true values of what `jo.improve` and SPIBB advise."""
    result = _study(problem, [_adviser(name) for name in ADVISERS], num_datasets)
    marks = problem.value(problem.behavior), problem.value(jo.solve(problem.mdp).policy)
    columns = zip(ADVISERS, result.estimates, strict=True)
    return {name: advice_summary(achieved, *marks) for name, achieved in columns}


def can_advise(setting: Setting) -> bool:
    """`jo.methods.safe_improvement` takes no range, horizon or clusters, and needs two episodes."""
    clustered = setting.num_clusters or setting.by_start
    return setting.num_episodes > 1 and not (setting.stated or setting.horizon or clustered)


def _study(problem: Problem, methods: list[jo.methods.Method], num_datasets: int) -> jo.Study:
    # An infinite range says nothing, so problems with and without one share their compiled code.
    ranges = {
        name: np.array(problem.options.get(name, (-np.inf, np.inf)))
        for name in ("reward_range", "return_range")
    }
    _running[:] = [jax.tree.map(np.asarray, _Inputs(problem.mdp, problem.distort, ranges))]
    return jo.study(
        problem.key, problem.undiscounted, problem.behavior, problem.target,
        problem.num_episodes, num_datasets, estimator=methods, step_limit=problem.step_limit,
        estimate_reward=True, estimate_initial=True, progress=False,
    )  # fmt: skip


def _inputs() -> _Inputs:
    """Return the running study's inputs as traced data."""
    return jax.pure_callback(lambda: _running[0], _running[0])


@functools.cache
def _interval(name: str, horizon: int | None, clustered: bool, bootstrap: int) -> jo.methods.Method:
    """`clustered` changes the traced code, and so has to tell the methods apart."""

    def run(data: jo.methods.Dataset) -> jo.methods.Outcome:
        mdp, distort, ranges = _inputs()
        key = jax.random.fold_in(data.key, 1)
        resampled = functools.partial(jo.intervals.bootstrap, key, num_resamples=bootstrap)
        found = (resampled if bootstrap else jo.intervals.delta_method)(
            distort(data.key, data.episodes), data.target, mdp.discount, confidence=CONFIDENCE,
            baseline=BASELINES[name], capacity=_capacity(data), horizon=horizon, **ranges,
        )  # fmt: skip
        return jo.methods.Outcome(found.value, (found.lower, found.upper))

    return jo.methods.Method(name, run, needs_episodes=True)


@functools.cache
def _verdict(horizon: int | None, clustered: bool) -> jo.methods.Method:
    def run(data: jo.methods.Dataset) -> jo.methods.Outcome:
        mdp, distort, ranges = _inputs()
        found = jo.verdicts.answer(
            distort(data.key, data.episodes), data.target, mdp.discount, discount_stops=False,
            capacity=_capacity(data), horizon=horizon, **ranges,
        )  # fmt: skip
        return jo.methods.Outcome(((found.basis > 0) | found.drifts).astype(float))

    return jo.methods.Method("verdict", run, needs_episodes=True)


@functools.cache
def _adviser(name: str) -> jo.methods.Method:
    """Report the advice's true value as the estimate, since the study's model has no discount."""

    def run(data: jo.methods.Dataset) -> jo.methods.Outcome:
        mdp, distort, _ = _inputs()
        episodes = distort(data.key, data.episodes)
        counts = jo.count(episodes, capacity=_capacity(data))
        data = dataclasses.replace(
            data, counts=counts, episodes=episodes, discount=mdp.discount, discount_stops=False
        )
        outcome = ADVISERS[name].run(data)
        return jo.methods.Outcome(jo.value(mdp, outcome.policy) + 0 * outcome.value)

    return jo.methods.Method(name, run, needs_episodes=True)


def _capacity(data: jo.methods.Dataset) -> int:
    """Return the most different outcomes that a log can show, at five for each pair."""
    return min(5 * data.target.size, data.episodes.capacity)
