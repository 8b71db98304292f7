"""One answer from all the evidence: the model's, a sounder estimate's, or none."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import Tallied, select
from jaxoff.intervals.analysis import Analysis, Interval, sampling_error
from jaxoff.intervals.corrections import OUTWARD, normal_quantile
from jaxoff.intervals.problem import hull
from jaxoff.runtime import Array, ArrayLike, Job, concrete, namespace, pytree
from jaxoff.verdicts.checks import Examination, Scores, examine
from jaxoff.verdicts.confounding import Outcomes, extreme
from jaxoff.verdicts.opinion import Evidence, Opinion, Optimism
from jaxoff.verdicts.weighted import weighted_opinions

BASES = "model", "doubly_robust", "step", "history", "none"
MODEL, HISTORY, NONE = (BASES.index(x) for x in ("model", "history", "none"))
FALSE_ALARM = 0.02  # The most that all the tests together reject a model that is right.
UNJUDGED = 0.25  # An estimate that cannot follow this share of episodes gives no verdict.
FEWEST_EPISODES = 30  # Nor do weights that leave fewer effective episodes.
MAX_SCREENED = 2**17
DEPENDENCE = "step", "previous_state"  # These tests are one-sided.
E = TypeVar("E", bound=Evidence)


@pytree
class Tests:
    """What a log says of its model.

    Attributes:
        scores: The model's tests by name, each with a score for some values and gains.
        drift: The score of the logged frequencies' value against what the logger's choices earned.
        possible: Whether the log is large enough for any test.
        sound: Whether the "step" and "history" models pass tests of their own.
        limit: The size at which a score rejects.
    """

    scores: Scores
    drift: Float[Array, ""]
    possible: Bool[Array, ""]
    sound: dict[str, Bool[Array, ""]]
    limit: float = jax.tree.static()

    @property
    def sizes(self) -> Scores:
        """How far each score counts against the model. A prediction that fails does not."""
        return {k: x.clip(0) if k in DEPENDENCE else abs(x) for k, x in self.scores.items()}

    @property
    def refuted(self) -> Bool[Array, ""]:
        """Whether some test rejects the model."""
        return (namespace(self).concatenate(list(self.sizes.values())) > self.limit).any()

    @property
    def drifts(self) -> Bool[Array, ""]:
        """Whether the logged frequencies are a poor stand-in for the logger."""
        return abs(self.drift) > self.limit


@pytree
class Verdict(Generic[E]):
    """An analysis, whose last policy is the logged behavior, with the checks on its model.

    Attributes:
        analysis: The analysis.
        tests: The tests of its model.
        opinions: Each policy's estimates that assume less, by name.
        optimism: If the first policy was fitted to this log, how much too good it looks.
    """

    analysis: E
    tests: Tests
    opinions: dict[str, tuple[Opinion, ...]]
    optimism: Optimism | None = None

    def about(self, index: int, baseline: int | None, confidence: float) -> "Question[E]":
        """Ask for one policy's value, or its paired gain over a `baseline` policy."""
        model = self.analysis.interval(index, baseline, confidence)
        return Question(self, index, baseline, confidence, model)


@dataclasses.dataclass(frozen=True, eq=False)
class Question(Generic[E]):
    """A value or a gain, with the `model`'s interval for it."""

    verdict: Verdict[E]
    index: int
    baseline: int | None
    confidence: float
    model: Interval

    def basis(self) -> Int[Array, ""]:
        """Return the place in `BASES` of the estimate that answers.

        If the model is refuted, that is the more precise of the doubly robust estimate and the
        model with the step, if it is sound. The model with history, which a hidden state can
        mislead, is the last resort.
        """
        xp, tests, widths = namespace(self.verdict), self.verdict.tests, [np.inf] * NONE
        for place, name in enumerate(BASES):
            if name in self.verdict.opinions:
                own, both = self.verdict.opinions[name][self.index], self.opinion(name)
                sound = tests.sound.get(name, both.size >= FEWEST_EPISODES) & xp.isfinite(
                    both.value
                )
                followed = xp.maximum(own.beyond, both.beyond - own.beyond) < UNJUDGED
                width = 2 * xp.sqrt((own.sums**2).sum()) + self._beyond(own)
                widths[place] = xp.where(sound & followed, width, np.inf)
        found = xp.asarray(widths)
        last_resort = xp.where(found[HISTORY] < np.inf, HISTORY, NONE)
        sounder = xp.where(found[:HISTORY].min() < np.inf, found[:HISTORY].argmin(), last_resort)
        return xp.where(tests.refuted, sounder, MODEL)

    def answer(self) -> Interval:
        """Return the interval of that estimate."""
        xp, tests, opinions = namespace(self.verdict), self.verdict.tests, self.verdict.opinions
        if xp is np and not (tests.refuted or tests.drifts):
            return self._discounted(self.model)
        others = [
            self._interval(self.opinion(x)) if x in opinions else self.withheld() for x in BASES[1:]
        ]
        basis = self.basis()
        chosen = jax.tree.map(lambda *x: xp.stack(x)[basis], self._with_drift(), *others)
        return self._discounted(chosen)

    def withheld(self) -> Interval:
        """Return the model's estimate, with an interval that holds all that is plausible."""
        lower, upper = self._plausible()
        return dataclasses.replace(self.model, lower=lower, upper=upper, unseen_width=upper - lower)

    def opinion(self, name: str) -> Opinion:
        """Return one of the estimates that assume less."""
        return self._paired(self.verdict.opinions[name].__getitem__)

    def alternative(self, name: str) -> Interval:
        """Return its interval. A model that stands may fill in what it cannot follow."""
        own, xp = self.opinion(name), namespace(self.verdict)
        if name == "per_decision":  # That one has no model.
            return self._discounted(self._interval(own))
        found = self._interval(
            dataclasses.replace(own, beyond=own.beyond * self.verdict.tests.refuted)
        )
        filled = self.model.stderr * xp.minimum(own.beyond, 1)
        return self._discounted(dataclasses.replace(found, stderr=xp.maximum(found.stderr, filled)))

    def confounded(
        self: "Question[Analysis]", outcomes: Outcomes, strength: ArrayLike, side: int
    ) -> Float[Array, ""]:
        """Return the lower end for `side` -1, or the upper for 1, under hidden confounding."""
        analysis, xp = self.verdict.analysis, namespace(self.verdict, strength)

        def own(place: int) -> Opinion:
            if place == len(analysis.fits) - 1:
                return Opinion.of_model(analysis, place)
            outward = side if place == self.index else -side
            return extreme(outcomes, analysis.problem, analysis.fits[place], strength, outward)

        both = self._discounted(self._interval(self._paired(own))), self.answer()
        ends = side * xp.stack([x.lower if side < 0 else x.upper for x in both])
        stated = side * self._stated()[int(side > 0)]
        return side * xp.minimum(
            xp.where(xp.isnan(ends), np.inf, ends).max(), xp.maximum(stated, ends[1])
        )

    def _paired(self, own: Callable[[int], Opinion]) -> Opinion:
        return own(self.index) if self.baseline is None else own(self.index) - own(self.baseline)

    def _interval(self, own: Opinion) -> Interval:
        """Give an opinion its interval, in which whatever lies beyond it may be worth anything.

        It reaches at least as far as the model's, which allows for what the log has missed.
        """
        xp, model = namespace(self.verdict, own), self.model
        error = sampling_error(own.sums, self.verdict.analysis.num_clusters, self.confidence)
        known = xp.maximum(
            error.margin, OUTWARD * (xp.stack([model.lower, model.upper]) - model.value)
        )
        plausible, stated = (
            xp.maximum(OUTWARD * (x - own.value), 0) for x in (self._plausible(), self._stated())
        )
        margin = xp.minimum(xp.clip(plausible, known, known + self._beyond(own)), stated)
        lower, upper = own.value + OUTWARD * margin
        added = xp.where(margin > known, margin - xp.where(margin > known, known, 0), 0).sum()
        anything = xp.minimum(model.unseen_width + added, margin.sum())
        return Interval(
            own.value, xp.sqrt(error.variance), lower, upper, model.unseen_probability, anything
        )

    def _with_drift(self) -> Interval:
        """Where the logger drifts, hold both its fitted value and what it was seen to earn."""
        verdict, model, xp = self.verdict, self.model, namespace(self.verdict)
        last, steady = verdict.analysis.num_policies - 1, xp is np and not verdict.tests.drifts
        if steady or last not in (self.index, self.baseline) or self.index == self.baseline:
            return model
        observed = verdict.opinions["step"][last]
        observed = dataclasses.replace(observed, beyond=0 * observed.beyond)
        seen = self._interval(
            self._paired(lambda x: observed if x == last else Opinion.of_model(verdict.analysis, x))
        )
        both = dataclasses.replace(
            seen,
            lower=xp.minimum(seen.lower, model.lower),
            upper=xp.maximum(seen.upper, model.upper),
        )
        return jax.tree.map(functools.partial(xp.where, verdict.tests.drifts), both, model)

    def _discounted(self, interval: Interval) -> Interval:
        optimism = self.verdict.optimism
        if optimism is None or self.index != 0:
            return interval
        return optimism.removed(interval)

    def _beyond(self, own: Opinion) -> Float[Array, ""]:
        low, high = self.verdict.analysis.plausible(self.index)
        return own.beyond * (high - low)

    def _plausible(self) -> Float[Array, " 2"]:
        ends = self._range(self.verdict.analysis.plausible(self.index))
        return hull(ends, namespace(self.verdict).stack([self.model.lower, self.model.upper]))

    def _stated(self) -> Float[Array, " 2"]:
        return self._range(self.verdict.analysis.stated)

    def _range(self, returns: Float[Array, " 2"]) -> Float[Array, " 2"]:
        """Return the range of the value or the gain, given that of returns."""
        if self.baseline is None:
            return returns
        return (
            (returns - returns[::-1]) if self.index != self.baseline else np.zeros(2, returns.dtype)
        )


def judge(
    data: Tallied, analysis: Analysis, *, discount_stops: bool, tests: Tests | None = None
) -> Verdict[Analysis]:
    """Check the model of an analysis, whose last policy must be the logged behavior.

    A long concrete log is screened on a sample of its episodes, and read whole if that fails.
    `tests` that were made on more data take the place of new ones.
    """
    weigh = functools.partial(weighted_opinions, data, analysis, discount_stops)
    weighted = Job(weigh).result if concrete(data, analysis) else weigh
    # A policy without a value, or with weights that overflow, gets NaN and no score.
    with np.errstate(over="ignore", invalid="ignore"):
        for part in (_sample(data), data) if concrete(data, analysis) else (data,):
            examination = examine(part, analysis)
            found = tests or _tested(examination)
            if part is data or not (found.refuted or found.drifts):
                break
    return Verdict(analysis, found, examination.opinions() | weighted())


def _sample(data: Tallied) -> Tallied:
    episodes = data.episodes
    if episodes.capacity <= MAX_SCREENED:
        return data
    chosen = np.arange(0, episodes.num_episodes, -(-episodes.capacity // MAX_SCREENED))
    part, steps = select(episodes, chosen, MAX_SCREENED)
    return Tallied(part, data.counts, data.cell[steps])


def _tested(examination: Examination) -> Tests:
    scores = examination.of_model()
    limit = normal_quantile(1 - FALSE_ALARM / (sum(map(len, scores.values())) + 1))
    sound = dict.fromkeys(examination.models, np.True_)
    tests = Tests(scores, examination.of_behavior(), examination.enough, sound, limit)
    if concrete(tests) and not tests.refuted:
        return tests
    sound = {name: (abs(examination.of_alternative(name)) <= limit).all() for name in sound}
    return dataclasses.replace(tests, sound=sound)
