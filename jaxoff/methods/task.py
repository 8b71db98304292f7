"""The problem that a study sets its methods, and how they are scored on one dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes, pairs
from jaxoff.data.mdp import MDP
from jaxoff.estimators.model import check_estimator
from jaxoff.estimators.rewards import OutcomeRewards, depends_on_outcome
from jaxoff.estimators.transitions import Estimator
from jaxoff.estimators.unseen import RULES, Unseen
from jaxoff.methods.faults import marked, outcome_of
from jaxoff.methods.method import Dataset, Method, model_based
from jaxoff.methods.rewards import Told, known_rewards
from jaxoff.runtime import Array, ArrayLike, fetched, lookup, namespace, pytree
from jaxoff.sampling import bits, observation
from jaxoff.sampling.graph import Legend, Request
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import evaluated, start_value
from jaxoff.solvers.evaluation import value
from jaxoff.solvers.reachability import reachable

OneEstimator = Estimator | Method


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `jo.study` that shape its compiled code. Build them with `read_options`."""

    unseen: Unseen
    estimate_reward: bool
    estimate_initial: bool
    horizon: int | None
    step_limit: int | None
    discount_stops: bool
    observation: tuple[int, ...] | None


def read_options(
    unseen: Unseen,
    estimate_reward: bool,
    estimate_initial: bool,
    horizon: int | None,
    step_limit: int | None,
    discount_stops: bool,
    labels: ArrayLike,
) -> Options:
    """Check the options. States that look alike may pay differently, so labels hide the rewards."""
    checks.one_of("unseen", unseen, *RULES)
    limits = checks.limit("horizon", horizon), checks.limit("step_limit", step_limit)
    seen = None if labels is None else tuple(observation.read_labels(labels).tolist())
    estimated = bool(estimate_reward) or seen is not None, bool(estimate_initial)
    return Options(unseen, *estimated, *limits, bool(discount_stops), seen)


def read_methods(estimator: object) -> tuple[Method, ...]:
    """Read an estimator or a method, a list of them, or a dictionary by name."""
    if isinstance(estimator, Mapping):
        named = estimator.items()
        methods = [dataclasses.replace(read_method(x), name=str(name)) for name, x in named]
    elif isinstance(estimator, Sequence) and not isinstance(estimator, str):
        methods = [read_method(x) for x in estimator]
    else:
        methods = [read_method(estimator)]
    names = [method.name for method in methods]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"estimators need distinct names, got {names}; a dictionary names them")
    return tuple(methods)


def read_method(estimator: Any) -> Method:
    """Return a method as it is, and a transition estimator as the model-based method."""
    if isinstance(estimator, Method):
        return estimator
    check_estimator(estimator)
    return model_based(estimator)


@pytree
class Task:
    """A problem, and what its methods know: of O labels if there is a `view`, or else of states.

    `needed` marks the pairs that the target can use. `truth` is NaN if traced inputs are invalid.
    """

    mdp: MDP
    legend: Legend
    view: observation.View | None
    truth: Float[Array, ""]
    behavior: Float[Array, "O A"]
    target: Float[Array, "O A"]
    needed: Bool[Array, "O A"]
    reward: Float[Array, "O A"] | None
    outcome_reward: OutcomeRewards | None
    initial: Float[Array, " O"] | None
    options: Options = jax.tree.static()


class Results(NamedTuple):
    """The per-dataset fields of `Study`, with the methods on the last axis.

    A field that no method fills is None, and NaN for the methods that do not if another does.
    Only a family of problems has `references`: the target's, the optimal and the behavior's value.
    """

    estimates: Float[Array, "*shape"]
    missed: Bool[Array, "*shape"]
    truths: Float[Array, "*shape"]
    achieved: Float[Array, "*shape"] | None
    lower: Float[Array, "*shape"] | None
    upper: Float[Array, "*shape"] | None
    references: Float[Array, "D cases 3"] | None = None


def told_of(mdp: MDP, options: Options) -> Told:
    """Decide what is told of a concrete model's rewards."""
    if options.estimate_reward:
        return "nothing"
    if not depends_on_outcome(mdp):
        return "pair"
    # At discount 0 no step shows its outcome, so only its reward tells what the pair pays.
    return "nothing" if mdp.discount == 0 and options.discount_stops else "outcome"


def make_task(
    request: Request, target: ArrayLike, options: Options, told: Told
) -> tuple[Task, Bool[Array, ""]]:
    """Check the target and solve for its value. The flag tells whether `told` suits the model."""
    mdp, behavior, initial, view = request.mdp, request.behavior, request.mdp.initial, None
    shape = mdp.available, mdp.probability.dtype
    if options.observation is None:
        target, valid = checks.read_probabilities(target, *shape, "target")
    else:
        view = observation.read_view(options.observation, mdp.available, initial > 0)
        target, valid = observation.read_seen_policy(view, target, *shape, "target")
        behavior, initial = observation.seen_behavior(view, request), view.summed(initial)
        valid &= view.valid
    acting = _acting(view, target)
    truth, states = fetched(evaluated(_truth, mdp, acting, options.horizon, "target"))
    needed = (states > 0)[:, None] & (acting > 0) & mdp.available
    needed = needed if view is None else view.summed(needed.astype(np.int32)) > 0
    truth = namespace(truth, valid, request.valid).where(valid & request.valid, truth, np.nan)
    rewards, suits = known_rewards(mdp, told)
    known = behavior, target, needed, *rewards, None if options.estimate_initial else initial
    return Task(mdp, request.legend, view, truth, *known, options), suits


def _acting(view: observation.View | None, policy: ArrayLike) -> Array:
    """Return a policy of the labels as one of the states."""
    return policy if view is None else lookup(policy, view.labels)


def _truth(mdp: MDP, policy: Array, horizon: int | None) -> tuple[tuple[Array, Array], Array]:
    truth, solved = start_value(mdp, policy, horizon)
    states = reachable(induce(mdp, policy), mdp.initial, None if horizon is None else horizon - 1)
    return (truth, states.astype(truth.dtype)), solved


def score(
    key: PRNGKeyArray,
    task: Task,
    counts: Counts,
    episodes: Episodes | None,
    methods: tuple[Method, ...],
) -> Results:
    """Run each method on the dataset that `key` drew."""
    data = _dataset(key, task, counts, episodes)
    missed = (task.needed & (data.counts.outcomes == 0)).any()
    fields = zip(*(_run(method, task, data, missed) for method in methods), strict=True)
    return Results(*map(_over_methods, fields))


def _dataset(key: PRNGKeyArray, task: Task, counts: Counts, episodes: Episodes | None) -> Dataset:
    if task.view is not None:
        counts = observation.seen_counts(task.view, counts)
    if task.view is not None and episodes is not None:
        # The true probabilities would reveal a hidden state that the behavior acts on.
        episodes = observation.seen_episodes(task.view, episodes)
        chance = jnp.where(episodes.mask, lookup(task.behavior.ravel(), pairs(episodes)), 1)
        episodes = dataclasses.replace(episodes, behavior_probability=chance)
    known = task.behavior, task.target, task.mdp.discount, task.reward, task.initial
    limits = task.options.unseen, task.options.horizon, task.options.step_limit
    rest = task.outcome_reward, task.options.discount_stops
    return Dataset(counts, episodes, bits.side_key(key, 0), *known, *limits, *rest)


def _over_methods(field: tuple[Array | None, ...]) -> Array | None:
    if all(x is None for x in field):
        return None
    return jnp.stack([jnp.nan if x is None else x for x in field])


def _run(method: Method, task: Task, data: Dataset, missed: Array) -> Results:
    outcome = outcome_of(method, data)
    estimate = checks.numeric(f"the value of {method.name}", outcome.value, ())
    truth, horizon = task.truth, outcome.horizon or data.horizon
    if outcome.policy is not None or horizon != data.horizon:
        policy = task.target if outcome.policy is None else outcome.policy
        policy = checks.numeric("policy", policy, data.target.shape, data.target.shape[:1])
        truth = value(task.mdp, _acting(task.view, policy), horizon=horizon)
    ok = data.counts.valid & jnp.isfinite(estimate) & jnp.isfinite(truth)
    achieved = None if outcome.policy is None else jnp.where(ok, truth, jnp.nan)
    # An interval may be sound where the point estimate fails, so it stands on its own.
    ends = [jnp.where(data.counts.valid, end, jnp.nan) for end in outcome.interval or ()]
    estimate = marked(jnp.where(ok, estimate, jnp.nan), outcome, data)
    return Results(estimate, missed, truth, achieved, *ends or (None, None))
