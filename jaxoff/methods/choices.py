"""Methods that choose a policy, whose true value and regret a study measures."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff import decisions, robust
from jaxoff.data import checks
from jaxoff.data.blocks import Tallied
from jaxoff.data.mdp import MDP
from jaxoff.data.tally import count_cells
from jaxoff.decisions import advice
from jaxoff.decisions.proposal import Search
from jaxoff.decisions.published import SCALE
from jaxoff.estimators.transitions import Estimator, sample_mean
from jaxoff.intervals.problem import Settings
from jaxoff.methods.method import Dataset, Method, Outcome, model_based
from jaxoff.solvers.control import solve


@functools.lru_cache(maxsize=64)
def optimal(estimator: Estimator = sample_mean) -> Method:
    """Choose the estimated model's optimal policy, and report its value there (Corollary 6).

    >>> jo.methods.optimal().name, jo.methods.optimal(jo.estimators.minimax).name
    ('optimal', 'optimal_minimax')
    """

    suffix = "" if estimator is sample_mean else "_" + model_based(estimator).name
    return Method("optimal" + suffix, lambda data: optimal_outcome(data.model(estimator)))


def optimal_outcome(model: MDP) -> Outcome:
    """Return a model's optimal policy and its value from the start, or NaN if it has none."""
    best = solve(model)
    value = jnp.where(model.initial > 0, model.initial * best.values, 0).sum()
    return Outcome(jnp.where(best.converged, value, jnp.nan), policy=best.policy)


@functools.lru_cache(maxsize=64)
def pessimistic(
    confidence: float = 0.95,
    *,
    reward_range: tuple[float, float] | None = None,
    may_end: bool = True,
    value_range: tuple[float, float] | None = None,
) -> Method:
    """Choose the policy whose worst case over `jo.robust.confidence_set` is best.

    It reports that worst case, which with probability `confidence` is below the policy's true
    value. Its regret then depends only on the data at the pairs that an optimal policy uses. The
    options are those of the set; ranges must be tuples.

    >>> jo.methods.pessimistic().name
    'pessimistic'
    """

    def run(data: Dataset) -> Outcome:
        known = data.counts, data.discount, data.reward, data.initial
        models = robust.confidence_set(
            *known,
            confidence=confidence,
            reward_range=reward_range,
            may_end=may_end,
            value_range=value_range,
        )
        bound = robust.solve(models)
        return Outcome(jnp.where(bound.converged, bound.value, jnp.nan), policy=bound.policy)

    return Method("pessimistic", run)


@functools.lru_cache(maxsize=64)
def lower_bound_penalty(
    value_range: tuple[float, float], *, scale: float = SCALE, confidence: float = 0.95
) -> Method:
    """Choose by `jo.decisions.lower_bound_penalty`, and report the penalised value.

    >>> jo.methods.lower_bound_penalty((0, 10)).name
    'lower_bound_penalty'
    """

    def run(data: Dataset) -> Outcome:
        known = data.counts, data.discount, data.reward, data.initial
        found = decisions.lower_bound_penalty(
            *known, value_range=value_range, scale=scale, confidence=confidence
        )
        return Outcome(found.value, policy=found.policy)

    return Method("lower_bound_penalty", run)


@functools.lru_cache(maxsize=64)
def baseline_bootstrapping(
    threshold: float = 10, *, known_behavior: bool = True, at_most: bool = False
) -> Method:
    """Choose by `jo.decisions.baseline_bootstrapping`, and report its estimated value.

    The baseline is the true logging policy, as in the paper, or else the logged frequencies.
    Unseen pairs follow the study's `unseen` rule; the paper's is "terminate".

    >>> jo.methods.baseline_bootstrapping(20).name
    'baseline_bootstrapping_20'
    """
    choose = functools.partial(
        decisions.baseline_bootstrapping, threshold=threshold, at_most=at_most
    )
    name = f"baseline_bootstrapping{'_at_most' * at_most}_{threshold:g}"
    return _from_baseline(name, choose, known_behavior)


@functools.lru_cache(maxsize=64)
def soft_baseline_bootstrapping(
    budget: float = 1, *, confidence: float = 0.95, known_behavior: bool = True
) -> Method:
    """Choose by `jo.decisions.soft_baseline_bootstrapping`, as `baseline_bootstrapping` does.

    >>> jo.methods.soft_baseline_bootstrapping(0.5).name
    'soft_baseline_bootstrapping_0.5'
    """
    choose = functools.partial(
        decisions.soft_baseline_bootstrapping, budget=budget, confidence=confidence
    )
    return _from_baseline(f"soft_baseline_bootstrapping_{budget:g}", choose, known_behavior)


def _from_baseline(name: str, choose: Callable[..., decisions.Choice], known: bool) -> Method:
    def run(data: Dataset) -> Outcome:
        problem = data.counts, data.discount, data.known_reward, data.initial
        found = choose(*problem, behavior=data.behavior if known else None, unseen=data.unseen)
        return Outcome(found.value, policy=found.policy)

    return Method(name + "_fitted" * (not known), run)


@functools.lru_cache(maxsize=64)
def safe_improvement(confidence: float = 0.95, *, deterministic: bool = False) -> Method:
    """Follow the advice of `jo.improve`: its policy if a gain is shown, or else the behavior.

    The value and the interval are those of whichever is advised, less the proposal's optimism.
    The true behavior is used only to act on "as logged". `jo.improve` estimates rewards and
    starts; for the same, pass `estimate_reward=True` and `estimate_initial=True` to the study.

    >>> jo.methods.safe_improvement().needs_episodes
    True
    """
    confidence = checks.confidence_level(confidence)

    def run(data: Dataset) -> Outcome:
        episodes = data.episodes
        assert episodes is not None
        room = min(data.counts.cells.count.size, episodes.capacity)
        tallied = Tallied(episodes, *count_cells(episodes, room))
        settings = Settings(data.discount, data.reward, data.initial, horizon=data.horizon)
        search = Search(episodes.available, deterministic=deterministic)
        place = np.arange(episodes.num_episodes)
        found = advice.advise(
            tallied, place, settings, confidence, search, discount_stops=data.discount_stops
        )

        both = (
            found.verdict.about(x, None, confidence).answer()
            for x in (advice.PROPOSED, advice.LOGGED)
        )
        advised = jax.tree.map(functools.partial(jnp.where, found.recommended), *both)
        changed = found.recommended & ~found.target.logged[:, None]
        policy = jnp.where(changed, found.target.probabilities, data.behavior)
        value = jnp.where(tallied.counts.valid, advised.value, jnp.nan)
        return Outcome(value, (advised.lower, advised.upper), policy)

    return Method("safe_improvement" + "_deterministic" * deterministic, run, needs_episodes=True)
