"""Examines an analysis: refits it with more in the state, and tests what each model assumes."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import Tallied, padded_episodes
from jaxoff.data.episodes import Episodes, pairs
from jaxoff.estimators.transitions import sample_mean
from jaxoff.importance.residuals import Backup, Residuals, within_horizon
from jaxoff.intervals.analysis import Analysis, step_discount
from jaxoff.intervals.clusters import locate
from jaxoff.intervals.fit import Fit, for_each
from jaxoff.intervals.problem import Problem
from jaxoff.runtime import (
    Array,
    concrete,
    divide,
    fetched,
    in_parallel,
    kernel,
    lookup,
    namespace,
    rounding,
)
from jaxoff.verdicts import contexts, scores
from jaxoff.verdicts.contexts import Contexts, Timeline, grouped
from jaxoff.verdicts.opinion import Opinion
from jaxoff.verdicts.scores import Cells, Terms

_LONG = 2**14
Scores = dict[str, Float[Array, " _K"]]


class _Policy(NamedTuple):
    """One policy's errors, and the weights that each estimate gives them."""

    fit: Fit
    residuals: Residuals
    error: Float[Array, " T"]  # With the values of the first step throughout.
    opinions: dict[str, Opinion]
    weights: dict[str, Float[Array, " T"]]


@dataclasses.dataclass(frozen=True, eq=False)
class Examination:
    """Some episodes, set against the fitted policies. The last of those is the logged behavior."""

    data: Tallied
    problem: Problem
    steps: Timeline
    models: dict[str, Contexts]
    policies: Sequence[_Policy]
    unit: Int[Array, " T"]
    enough: Bool[Array, ""]

    def opinions(self) -> dict[str, tuple[Opinion, ...]]:
        """Return each policy's value in the models with the "step" and the "history"."""
        return {name: tuple(x.opinions[name] for x in self.policies) for name in self.models}

    def of_model(self) -> Scores:
        """Test the plain model: for dependence on the past, and by its gap from each estimate."""
        xp, steps, problem = namespace(self.steps), self.steps, self.problem
        index, dtype = grouped(0 * steps.pair, steps.pair, problem.steps.visits.size), problem.dtype
        every, counted = (Cells.of(index, x, dtype) for x in (steps.episodes.mask, steps.counted))
        period = (4 * xp.log2(steps.step + 1)).astype(np.int32)
        pasts = {"step": [period], "previous_state": self._past(1)}
        tests = {name: functools.partial(self._learnt, every, x) for name, x in pasts.items()}
        placed, effects = locate(steps.episodes, self.data.cell, problem), []
        for each in self.policies:
            point, paid = each.fit.point, placed.reward - lookup(problem.bins.mean, placed.bin)
            effect = lookup(point.outcome, placed.bin) + lookup(point.reward, placed.bin) * paid
            per_weight = divide(problem.steps.visits, point.occupancy).ravel()
            # Another estimator may be biased on purpose, which says nothing against the state.
            plain = problem.settings.estimator is sample_mean
            effects.append(effect * lookup(per_weight, steps.pair) if plain else None)

        def gaps(name: str) -> Float[Array, " K"]:
            both = zip(self.policies, effects, strict=True)
            return self._scored(
                [scores.gap(counted, x.weights[name], x.residuals.error, y) for x, y in both]
            )

        tests |= {f"{x}_gap": functools.partial(gaps, x) for x in self.policies[0].weights}
        found = (
            in_parallel(operator.call, tests.values())
            if _is_long(steps)
            else map(operator.call, tests.values())
        )
        return {name: x * self.enough for name, x in zip(tests, found, strict=True)}

    def of_behavior(self) -> Float[Array, ""]:
        """Test whether the logged frequencies earn in the model what the logger's choices did."""
        steps, problem, logged = self.steps, self.problem, self.policies[-1]
        state, point = steps.pair // steps.episodes.num_actions, logged.fit.point
        cells = Cells.of(grouped(0 * state, state, len(point.start)), steps.counted, problem.dtype)
        visits, uses = (
            x.sum(axis=1, keepdims=True) for x in (problem.steps.visits, point.occupancy)
        )
        effect = lookup((point.choice * divide(visits, uses)).ravel(), steps.pair)
        advantage = _significant(logged.residuals.advantage, logged.fit)
        terms = scores.gap(cells, logged.weights["step"], advantage, effect)
        return terms.score(self.unit) * self.enough

    def of_alternative(self, name: str) -> Float[Array, " K"]:
        """Test the model with the "step" or the "history" in turn, by what it still leaves out."""
        cells = Cells.of(self.models[name].cell, self.steps.counted, self.problem.dtype)
        found = [self._learnt(cells, self._past(1 if name == "step" else 2)).clip(0)]
        for other in [x for x in self.policies[0].weights if x not in ("step", name)]:
            found.append(
                self._scored(
                    [cells.predicted(x.weights[other], x.residuals.error) for x in self.policies]
                )
            )
        return namespace(found).concatenate(found)

    def _past(self, lag: int) -> list[Int[Array, " T"]]:
        """Return the state and the action so many steps before."""
        past = list(divmod(self.steps.pair, self.steps.episodes.num_actions))
        for _ in range(lag):
            past = [self.steps.previous(x) for x in past]
        return past

    def _learnt(self, cells: Cells, past: list[Int[Array, " T"]]) -> Float[Array, " K"]:
        found = [scores.learnt(cells, past, x.error, self.unit) for x in self.policies[:-1]]
        return namespace(found).stack(found)

    def _scored(self, terms: list[Terms]) -> Float[Array, " K"]:
        """Score each policy's value, and its gain over the logged behavior."""
        found = [x.score(self.unit) for x in (*terms, *(x - terms[-1] for x in terms[:-1]))]
        return namespace(found).stack(found)


def examine(data: Tallied, analysis: Analysis) -> Examination:
    """Prepare the checks on these episodes, which may be only some of those analysed."""
    problem = analysis.problem
    if not concrete(data, analysis):
        data = jax.tree.map(jax.numpy.asarray, data)
    steps = contexts.timeline(with_known_rewards(data.episodes, problem), problem)
    timed = contexts.by_step(steps)
    models = {"step": timed, "history": contexts.by_history(steps, timed)}
    weighed = functools.partial(_weighed, steps, models, problem)
    policies = (in_parallel if _is_long(steps) else for_each)(weighed, analysis.fits)
    return Examination(data, problem, steps, models, policies, *scores.units(steps))


def _is_long(steps: Timeline) -> bool:
    """Tell whether work on these steps repays several threads."""
    return concrete(steps) and len(steps.step) > _LONG


def with_known_rewards(episodes: Episodes, problem: Problem) -> Episodes:
    """Make each step pay its pair's mean reward, if that is known."""
    if (known := problem.settings.reward) is None:
        return episodes
    return dataclasses.replace(
        episodes, reward=lookup(known.ravel(), pairs(episodes)) * episodes.mask
    )


def _weighed(steps: Timeline, models: dict[str, Contexts], problem: Problem, fit: Fit) -> _Policy:
    xp, episodes, settings = namespace(steps, problem, fit), steps.episodes, problem.settings
    residuals = constant = fitted_backup(problem, fit).residuals(episodes, step_discount(problem))
    if settings.horizon is not None:
        residuals = staged_residuals(episodes, problem, fit)
    residuals = residuals._replace(error=_significant(residuals.error, fit))
    found = {
        name: contexts.refitted(steps, x, fit.target, residuals, settings.initial is not None)
        for name, x in models.items()
    }
    opinions, weights = ({name: x[i] for name, x in found.items()} for i in (0, 1))
    if (logged := episodes.behavior_probability) is not None:
        chosen = lookup(fit.target.probabilities.ravel(), steps.pair)
        follows = lookup(fit.target.logged, steps.pair // episodes.num_actions)
        ratio = xp.where(follows, 1, divide(chosen, logged)).astype(problem.dtype) * steps.counted
        weights["weighted"] = contexts.products(steps, ratio)
        # Over long episodes, products say little. One step's ratio still shows what the logger saw.
        uses = (x.sum(axis=1) for x in (fit.point.occupancy, problem.steps.visits))
        weights["probability"] = ratio * lookup(divide(*uses), steps.pair // episodes.num_actions)
    return _Policy(fit, residuals, _significant(constant.error, fit), opinions, weights)


def _significant(x: Float[Array, " T"], fit: Fit) -> Float[Array, " T"]:
    """Clear the errors that only the rounding of the values has left."""
    return namespace(x, fit).where(abs(x) > rounding(abs(fit.values.actions).max()), x, 0)


def fitted_backup(problem: Problem, fit: Fit) -> Backup:
    """Return a fitted policy's Bellman equation at an episode's first step."""
    values, discount = fit.values, problem.settings.discount
    means = (
        values.reward,
        divide(values.onward, discount),
        divide(problem.steps.ended, problem.steps.decided),
    )
    return Backup(values.states, values.later, *means, discount)


def staged_residuals(episodes: Episodes, problem: Problem, fit: Fit) -> Residuals:
    """Return a policy's residuals under a horizon."""
    size, policy = episodes.capacity, fit.target.policy(problem.counts)
    if concrete(episodes, problem):
        episodes = dataclasses.replace(episodes, behavior_probability=None)
        episodes = padded_episodes(episodes, problem.layout.available)
        problem = problem.shareable()
    found = fetched(_staged(episodes, problem, policy))
    return Residuals(found.start, found.error[:size], found.advantage[:size])


@kernel()
def _staged(episodes: Episodes, problem: Problem, policy: Float[Array, "S A"]) -> Residuals:
    model, horizon = problem.settings.model(problem.counts), problem.settings.horizon
    assert horizon is not None
    return within_horizon(
        episodes, model, policy, step_discount(problem), horizon, problem.settings.steps
    )
