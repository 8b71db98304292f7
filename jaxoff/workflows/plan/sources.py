"""Brings a pilot log and a model to the one form that planning starts from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.blocks import grown
from jaxoff.data.checks import read_probabilities
from jaxoff.data.counts import Counts, Tally
from jaxoff.data.episodes import cut_off
from jaxoff.data.mdp import MDP
from jaxoff.intervals.analysis import Analysis
from jaxoff.intervals.fit import Fit, fit, stepwise_variance
from jaxoff.intervals.problem import Target, pose
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.planning.forecast import Forecast, forecast
from jaxoff.planning.lifetime import Lifetime, natural_limit
from jaxoff.runtime import divide, fetched
from jaxoff.solvers.evaluation import value
from jaxoff.workflows.shared.assessment import LOGGED, assess
from jaxoff.workflows.shared.options import Options

FEW_STEPS = 10  # With fewer, a pilot says too little of a pair.
_AMPLE = 1e12
_PRIOR_STEPS = np.append(0, np.geomspace(0.01, 1000, 11))


@dataclasses.dataclass(frozen=True)
class Goal:
    """The wanted width, the step limit of new episodes, and the options of their evaluation."""

    width: float
    step_limit: int | None
    options: Options


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """What is known before planning. Arrays over states may have spare rows beyond the labels.

    Attributes:
        mdp: The model in which episodes are collected.
        forecast: The interval's parts.
        lifetime: How the new episodes are cut off.
        step_limit: Their greatest length.
        target: The policy to evaluate.
        logged: The present logging policy, if known.
        samples: The steps behind each pair's row of the model.
        pinned: The states in which the target is the logged behavior, which must then not change.
        listed: The states to give a policy for.
        states: The states' labels.
        actions: The actions' labels.
        num_episodes: The episodes in hand.
        present_width: The width that they give.
        pilot: Their log.
        noise: The standard deviation of a step's outcome within a pair of the pilot.
        refuted: Whether the pilot refutes its model.
        luck: The part of each pair's advantage in the pilot that is noise.
    """

    mdp: MDP
    forecast: Forecast
    lifetime: Lifetime
    step_limit: int
    target: Float[np.ndarray, "S A"]
    logged: Float[np.ndarray, "S A"] | None
    samples: Float[np.ndarray, "S A"]
    pinned: Bool[np.ndarray, " S"]
    listed: Bool[np.ndarray, " S"]
    states: Sequence[Label]
    actions: Sequence[Label]
    num_episodes: int = 0
    present_width: float | None = None
    pilot: Log | None = None
    noise: float = 0
    refuted: bool = False
    luck: Float[np.ndarray, "..."] | float = 0

    def error(self, occupancy: Float[np.ndarray, "S A"]) -> float:
        """Return the standard error of what these uses of the pairs earn in the model."""
        return self.noise * float(np.sqrt((occupancy**2 / np.maximum(self.samples, 1)).sum()))


def from_model(mdp: MDP, policy: Any, behavior: Any, goal: Goal) -> Source:
    """Fit the policy to the counts that ample data would give, as `evaluate` would."""
    if any(isinstance(x, Mapping | str) for x in (policy, behavior)):
        raise TypeError("a model has no labels; give [S, A] probabilities or [S] actions")
    options = goal.options
    for name in ("columns", "ends", "decimal", "encoding"):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} is for reading a log, but this is a model")
    discount = np.float64(options.discount)
    mdp = dataclasses.replace(mdp.astype(np.float64).unshared(), discount=discount)
    target, logged = read_probabilities(policy, mdp.available, discount.dtype)[0], None
    if behavior is not None:
        logged = read_probabilities(behavior, mdp.available, discount.dtype, "behavior")[0]
    worth = float(value(mdp, target, horizon=options.horizon))
    problem = pose(_ample_counts(mdp), options.settings(discount, options.reward, options.initial))
    nowhere = np.zeros(len(target), bool)
    fitted = _with_scale(fit(Target(target, nowhere), problem, np.array([worth])))
    limit = goal.step_limit or options.horizon or int(natural_limit(mdp, target))
    return Source(
        mdp, forecast(problem, fitted, goal.width, options.confidence),
        Lifetime.limited(limit), limit, target, logged, problem.counts.visits, nowhere,
        ~mdp.terminal, range(mdp.num_states), range(mdp.num_actions),
    )  # fmt: skip


def _ample_counts(mdp: MDP) -> Counts:
    extra = 0 * mdp.probability if mdp.cell_reward is None else mdp.cell_reward
    cells = Tally.of(_AMPLE * mdp.probability, mdp.layout.per_cell(mdp.pair_reward) + extra)
    none = Tally.of(0 * mdp.pair_reward, 0 * mdp.pair_reward)
    return Counts(mdp.layout, cells, none, none, _AMPLE * mdp.initial, np.True_)


def from_log(source: Any, policy: Any, behavior: Any, goal: Goal) -> Source:
    """Read a pilot, and assess the policy on it as `evaluate` does."""
    (log, [given], stated, *_), settings = goal.options.read(source, [policy], behavior)
    assessment = assess(log, {"policy": given.probabilities}, settings, goal.options)
    problem, fitted = assessment.analysis.problem, _with_scale(assessment.fit("policy"))
    counts, interval = problem.counts, assessment.question("policy").model
    target = grown(given.probabilities, counts.num_states)
    named, shown = np.asarray(target.any(axis=1)), counts.visits.any(axis=1)
    logged = _logging_policy(counts)
    if stated is not None:
        table = grown(stated.probabilities, counts.num_states)
        logged = np.where(table.any(axis=1, keepdims=True), table, logged)
    mdp = fetched(problem.settings.model(counts))
    luck = np.zeros(())
    if assessment.behavior_ends:  # Any policy's gain is its own sum of the logger's advantages.
        luck = _luck(assessment.fit(LOGGED).values.actions, counts.visits, float(fitted.noise))
    if counts.starts.any():  # A stated start changes the value, not where episodes are collected.
        mdp = dataclasses.replace(mdp, initial=counts.starts / counts.starts.sum())
    width = float(interval.upper - interval.lower)
    return Source(
        mdp, _forecast(assessment.analysis, goal.width, assessment.confidence).matched(width),
        *_lifetime(log, float(mdp.discount), goal.step_limit),
        fitted.target.policy(counts) * mdp.available,
        logged, counts.visits, ~named & goal.options.follow_logged, named | shown,
        log.states, log.actions, log.episodes.num_episodes, width, log,
        float(fitted.noise), bool(assessment.verdict.tests.refuted), luck,
    )  # fmt: skip


def _luck(
    values: Float[np.ndarray, "S A"], steps: Float[np.ndarray, "S A"], noise: float
) -> Float[np.ndarray, "S A"]:
    """Return the part of each action's lead in its state that is noise, by empirical Bayes.

    A search is drawn to the pairs that were lucky, and would take their luck for a gain. No pair
    loses more than the largest error that chance gives, so one that stands out keeps its lead.
    """
    total, seen = steps.sum(axis=1, keepdims=True), steps > 0
    lead = seen * (values - divide((steps * values).sum(axis=1, keepdims=True), total))
    freedom = seen.sum() - (total > 0).sum()
    # An excess within twice its own error is taken for chance.
    excess = (steps * lead**2).sum() - noise**2 * (freedom + 2 * np.sqrt(2 * freedom))
    signal = divide(np.maximum(excess, 0), (steps - divide(steps**2, total)).sum())
    variance = noise**2 / np.maximum(steps, 1)
    most = np.sqrt(2 * np.log(max(seen.sum(), 1)) * variance)
    return np.clip(lead * divide(variance, variance + signal), -most, most)


def _with_scale(fitted: Fit) -> Fit:
    if fitted.plausible.scaleless:
        raise ValueError(
            "every reward is 0, so nothing tells how much data is enough; state reward_range "
            "(--reward-range), or start from a pilot that earns something"
        )
    return fitted


def _forecast(analysis: Analysis, wanted: float, confidence: float) -> Forecast:
    """Count the pilot's data, and take new clusters to inflate the variance as its own do."""
    problem, fitted, clusters = analysis.problem, analysis.fits[0], analysis.clusters
    shown = analysis.error(0, None, confidence).variance
    if not analysis.clustered:  # An excess within twice its own error is taken for chance.
        shown -= 2 * np.sqrt((clusters.sums[0] ** 4).sum())
    by_step = stepwise_variance(problem, fitted.point, fitted.noise)
    inflation = max(shown / by_step, 1) if by_step > 0 else 1
    parts = forecast(problem, fitted, wanted, confidence)
    return dataclasses.replace(
        parts,
        variance=inflation * parts.variance,
        start=inflation * parts.start,
        held=np.where(fitted.unseen > 0, 0, problem.counts.visits),
        starts=problem.counts.starts.sum(),
        clusters=np.float64(clusters.num_clusters),
        cluster_size=np.float64(len(analysis.returns) / clusters.num_clusters),
    )


def _lifetime(log: Log, discount: float, step_limit: int | None) -> tuple[Lifetime, int]:
    episodes = log.episodes
    kept = discount if episodes.stopped.any() else 1
    if step_limit is not None:
        return Lifetime.limited(step_limit, kept), step_limit
    lengths, cut = episodes.lengths, cut_off(episodes)
    whole = (episodes.initial_state >= 0) | (episodes.initial_state < 0).all()
    return Lifetime.like(lengths[whole], cut[whole], kept), max(int(lengths[whole].max()), 1)


def _logging_policy(counts: Counts) -> Float[np.ndarray, "S A"]:
    """Shrink each state's frequencies towards those of all states, as far as predicts best.

    An action that a random logger has yet to take then keeps a chance, and one that a
    deterministic logger never takes does not. The weight is chosen by leaving one step out.
    """
    visits = counts.visits
    prior = visits.sum(axis=0)[None] * counts.layout.available
    prior = divide(prior, prior.sum(axis=1, keepdims=True))
    total = visits.sum(axis=1, keepdims=True)
    state, action = np.nonzero((visits > 0) & (total > 1))
    own, others, share = visits[state, action], total[state, 0] - 1, prior[state, action]
    with np.errstate(divide="ignore"):
        fits = [(own * np.log((own - 1 + k * share) / (others + k))).sum() for k in _PRIOR_STEPS]
    weight = visits + prior * np.where(total > 0, _PRIOR_STEPS[np.argmax(fits)], 1)
    return divide(weight, weight.sum(axis=1, keepdims=True))
