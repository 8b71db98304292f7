"""Sets the linear model beside estimates that assume less, for the same verdict as a table's."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from jaxoff.data.blocks import select
from jaxoff.data.episodes import cluster_of
from jaxoff.features.analysis import LinearAnalysis, analyse
from jaxoff.features.sample import Sample
from jaxoff.features.weighted import weighted_opinions
from jaxoff.intervals.corrections import normal_quantile
from jaxoff.runtime import Array, divide, rounding
from jaxoff.verdicts.opinion import Opinion
from jaxoff.verdicts.verdict import FALSE_ALARM, FEWEST_EPISODES, MAX_SCREENED, Tests, Verdict

_KINDS = 3  # The model is set against the step, history, and the logging probabilities.


def judge(analysis: LinearAnalysis, seed: int) -> Verdict[LinearAnalysis]:
    """Check the model of an analysis, whose last policy must be the logged behavior.

    If the errors depend on the past, the model is fitted again with the past among its features.
    The basis's own error can look like that too, so only a real gap in the estimates refutes it.
    """
    sample, questions = analysis.model.sample, _questions(analysis)
    limit = normal_quantile(1 - FALSE_ALARM / (_KINDS * len(questions)))
    possible = bool(analysis.num_clusters >= FEWEST_EPISODES)
    opinions = weighted_opinions(analysis)
    sound: dict[str, Array] = {}
    scores = {"weighted_gap": np.zeros(1)}
    if possible and opinions:
        own = _opinions(analysis)
        scores["weighted_gap"] = _gaps(own, opinions["doubly_robust"], analysis.bias, questions)
    if (
        possible
        and _suspect(analysis, limit)
        and not _cleared(sample, analysis.stated, limit, seed)
    ):
        found, gaps, sound = _refitted(analysis, limit, seed)
        opinions, scores = opinions | found, scores | gaps
    return Verdict(
        analysis, Tests(scores, np.zeros(()), np.bool_(possible), sound, limit), opinions
    )


def dependence(analysis: LinearAnalysis, index: int) -> dict[str, float]:
    """Return the scores of a policy's weighted errors against the step, and the step before."""
    sample, x, terms = analysis.model.sample, analysis.model.sample.episodes, analysis.terms
    weight, error, later = terms.weight[index], terms.error[index], sample.step > 0
    cluster = cluster_of(x)[x.episode]

    def score(past: np.ndarray) -> float:
        past = past - divide(abs(weight) @ past, abs(weight).sum())
        sums = np.bincount(cluster, weight * error * past)
        # The basis is in float32, so smaller errors say nothing.
        least = abs(weight * past).sum() * rounding(np.ptp(analysis.returns).astype(np.float32))
        return float(divide(abs(sums.sum()), np.sqrt(sums @ sums) + least))

    before = (score(later * np.roll(y, 1)) for y in (error, weight, terms.fitted[index]))
    return {"step": score(np.log1p(sample.step)), "previous_state": max(before)}


def _suspect(analysis: LinearAnalysis, limit: float) -> bool:
    policies = range(analysis.num_policies)
    return any(max(dependence(analysis, i).values()) > limit for i in policies)


def _cleared(sample: Sample, stated: np.ndarray, limit: float, seed: int) -> bool:
    """Tell whether a long log's model passes on a sample of its episodes."""
    x = sample.episodes
    if x.capacity <= 2 * MAX_SCREENED:
        return False
    chosen = np.arange(0, x.num_episodes, -(-x.capacity // MAX_SCREENED))
    part = analyse(dataclasses.replace(sample, episodes=select(x, chosen)[0]), stated, seed)
    return all(abs(y).max() <= limit for y in _refitted(part, limit, seed)[1].values())


def _refitted(
    analysis: LinearAnalysis, limit: float, seed: int
) -> tuple[dict[str, tuple[Opinion, ...]], dict[str, Array], dict[str, Array]]:
    """Return the models with the step and with history: their opinions, gaps and soundness."""
    sample, questions = analysis.model.sample, _questions(analysis)
    step, history = (
        analyse(with_step(x), analysis.stated, seed) for x in (sample, with_history(sample))
    )

    def gaps(first: LinearAnalysis, second: LinearAnalysis) -> np.ndarray:
        both = _opinions(first), _opinions(second)
        return _gaps(*both, lambda x: first.bias(x) + second.bias(x), questions)

    sound = {
        "step": (gaps(step, history) <= limit).all(),
        "history": np.bool_(not _suspect(history, limit)),
    }
    opinions = {"step": _opinions(step), "history": _opinions(history)}
    return (
        opinions,
        {"step_gap": gaps(analysis, step), "history_gap": gaps(analysis, history)},
        sound,
    )


def _questions(analysis: LinearAnalysis) -> Float[np.ndarray, "Q M"]:
    """Return the policies' signs in each value, and in each gain over the logged behavior."""
    values = np.eye(analysis.num_policies)
    return np.vstack([values, values[:-1] - values[-1:]])


def _opinions(analysis: LinearAnalysis) -> tuple[Opinion, ...]:
    found = (Opinion.of_model(analysis, i) for i in range(analysis.num_policies))
    return tuple(
        dataclasses.replace(x, beyond=np.asarray(min(y, 1.0)))
        for x, y in zip(found, analysis.beyond, strict=True)
    )


def _gaps(
    first: Sequence[Opinion],
    second: Sequence[Opinion],
    allowance: Callable[[np.ndarray], float],
    questions: Float[np.ndarray, "Q M"],
) -> Float[np.ndarray, " Q"]:
    """Return how many standard errors two estimates lie apart, beyond an allowance for bias."""
    gaps = [x - y for x, y in zip(first, second, strict=True)]
    values, sums = np.array([x.value for x in gaps]), np.stack([x.sums for x in gaps])
    excess = abs(questions @ np.nan_to_num(values)) - [allowance(x) for x in questions]
    least = rounding(abs(np.array([x.value for x in first])).max())
    errors = np.linalg.norm(questions @ np.nan_to_num(sums), axis=1) + least
    return divide(np.maximum(excess, 0), errors) * (abs(questions) @ np.isnan(values) == 0)


def with_step(sample: Sample) -> Sample:
    """Add the step to the features. A horizon is then the step at which every episode ends."""
    x, step = sample.episodes, sample.step
    if sample.horizon is not None and step.max() + 1 >= sample.horizon:
        x = select(x, np.arange(x.num_episodes), sample.horizon)[0]
        x = dataclasses.replace(x, terminated=x.terminated | (x.step == sample.horizon - 1))
        sample = dataclasses.replace(sample, episodes=x, horizon=None)
    time, on = np.zeros(x.num_states, np.float32), x.next_state >= 0
    time[x.state], time[x.next_state[on]] = sample.step, sample.step[on] + 1
    if not x.terminated[sample.step == sample.step.max()].all():
        # Beyond the log, episodes go on as they did in the last quarter of its steps.
        time = np.minimum(time, 3 * sample.step[sample.used].max() // 4)
    latest = 2 * (time == time[x.state].max())
    clocks = np.column_stack(
        [_standardised(np.column_stack([time, np.log1p(time)])), latest.astype(np.float32)]
    )
    return dataclasses.replace(sample, inputs=lambda i: np.hstack([sample.inputs(i), clocks[i]]))


def with_history(sample: Sample) -> Sample:
    """Add the features, the action and the reward of the step before. At a start they are 0."""
    x = sample.episodes
    before, on = np.full(x.num_states, -1), np.flatnonzero(x.next_state >= 0)
    before[x.next_state[on]] = on
    reward, actions = _standardised(x.reward[:, None]), 2 * np.eye(x.num_actions, dtype=np.float32)

    def inputs(states: np.ndarray) -> np.ndarray:
        step = before[states]
        past = np.hstack([sample.inputs(x.state[step]), actions[x.action[step]], reward[step]])
        return np.hstack([sample.inputs(states), past * (step >= 0)[:, None]])

    return dataclasses.replace(sample, inputs=inputs)


def _standardised(x: Float[np.ndarray, "S F"]) -> Float[np.ndarray, "S F"]:
    return divide(x - x.mean(axis=0, keepdims=True), x.std(axis=0, keepdims=True)).astype(
        np.float32
    )
