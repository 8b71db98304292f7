"""The public kernel of the verdict."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.episodes import Episodes
from jaxoff.intervals.analysis import Interval
from jaxoff.intervals.api import analyse_arguments, flagged
from jaxoff.intervals.problem import Settings
from jaxoff.runtime import Array, ArrayLike, namespace, promoting, pytree
from jaxoff.verdicts.confounding import outcomes
from jaxoff.verdicts.verdict import judge


@pytree
class Answer:
    """A value or a gain, after the checks on the model.

    Attributes:
        interval: The estimate that answers, with its interval.
        basis: The place in `jo.verdicts.BASES` of that estimate's name. The model's is 0.
        drifts: Whether the logged frequencies are a poor stand-in for the logger.
        confounded: The lower and upper ends under `confounding`, if that was given.
    """

    interval: Interval
    basis: Int[Array, ""]
    drifts: Bool[Array, ""]
    confounded: Float[Array, " 2"] | None


@promoting
def answer(
    episodes: Episodes,
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    discount_stops: bool,
    confidence: float = 0.95,
    baseline: ArrayLike = None,
    confounding: ArrayLike = None,
    capacity: int | None = None,
    **known: Any,
) -> Answer:
    """Return the headline of `jo.evaluate`: the model's interval, unless the data refutes it.

    The other arguments are those of `jo.intervals.delta_method`.

    Args:
        discount_stops: As in `jo.importance.weigh`: False for a real log.
        confounding: The most by which a hidden cause may change an action's odds, at least 1.

    >>> table = dict(episode=np.arange(200) // 2, state=[0] * 200, action=[0] * 200)
    >>> episodes = jo.logs.read(table | dict(reward=[0, 1] * 100), ends="terminated").episodes
    >>> found = jo.verdicts.answer(episodes, [0], 0.5, discount_stops=False)
    >>> print(jo.verdicts.BASES[found.basis], f"{found.interval.value:.2f}")
    step 0.50
    """
    confidence, logged = (
        checks.confidence_level(confidence),
        isinstance(baseline, str) and baseline == "logged",
    )
    given = {"policy": policy, "baseline": None if logged else baseline, "behavior": "logged"}
    data, analysis, valid = analyse_arguments(
        episodes, given, Settings(discount, **known), capacity
    )
    verdict = judge(data, analysis, discount_stops=discount_stops)
    question, ends = verdict.about(0, None if baseline is None else 1, confidence), None
    interval = flagged(question.answer(), valid)
    if confounding is not None:
        strength, found = read_strength(confounding), outcomes(data, analysis.problem)
        sides = [question.confounded(found, strength, side) for side in (-1, 1)]
        xp = namespace(sides, interval, strength)
        ends = xp.where((strength >= 1) & ~xp.isnan(interval.value), xp.stack(sides), np.nan)
    return Answer(interval, question.basis(), verdict.tests.drifts, ends)


def read_strength(confounding: ArrayLike) -> Float[Array, ""]:
    """Check the factor by which a hidden cause may change an action's odds."""
    return checks.scalar("confounding", confounding, 1, np.inf, "[)")
