"""Searches for a shallow tree that improves on the logged behavior, by policy iteration."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.features.analysis import analyse_model
from jaxoff.features.model import Model, fit, learn
from jaxoff.features.sample import Sample, in_blocks
from jaxoff.features.support import unsupported
from jaxoff.features.system import Pairs, solve
from jaxoff.features.trees import Leaf, grow
from jaxoff.intervals.corrections import OUTWARD
from jaxoff.runtime import divide

MAX_ROWS = 2**14  # A tree is grown on at most this many steps.
_ROUNDS = 5


def propose(
    sample: Sample,
    steps: Int[np.ndarray, " B"],
    answers: Bool[np.ndarray, "B Q"],
    policy_of: Callable[[tuple[Leaf, ...]], Float[np.ndarray, "S A"]],
    depth: int,
    seed: int,
    *,
    deterministic: bool,
) -> tuple[Leaf, ...]:
    """Return the tree whose gain is surest. A leaf's option is an action, or -1 for "as logged".

    `answers` are those of some `steps` to the questions that the tree may ask. The sample's one
    policy is the logged behavior. Each round adds the gradient of the gain's lower bound at the
    last tree to those at the earlier ones, and grows the tree that gains most by their sum.
    """
    x, model = sample.episodes, fit(sample, learn(sample, seed))
    lacking, states = unsupported(sample, model.basis, seed), x.state[steps]
    weight = (sample.discount or 1.0) ** sample.step[steps] * (
        sample.step[steps] < (sample.horizon or np.inf)
    )
    slopes = _slopes(model, model.solutions[0].values, steps, weight, lacking[states])
    total, tried = np.zeros(()), dict[tuple[Leaf, ...], float]()
    for _ in range(_ROUNDS):
        total = total + slopes
        grown = grow(answers, total[:, int(deterministic) :], depth)
        tree = tuple(y._replace(option=y.option - (not deterministic)) for y in grown)
        if tree in tried:
            continue
        proposed = dataclasses.replace(sample, policies=[policy_of(tree), *sample.policies])
        found = analyse_model(fit(proposed, model.basis), lacking, OUTWARD * np.inf)
        tried[tree] = -np.inf
        if found.solved.all():
            gain = found.interval(0, 1, 0.95)
            tried[tree], values = float(gain.lower), _cautious(found.model, 2 * gain.stderr)
            slopes = _slopes(found.model, values, steps, found.arrivals[0, states], lacking[states])
    return max(tried, key=tried.__getitem__)


def _cautious(model: Model, margin: float) -> Float[np.ndarray, "H D"]:
    """Return the first policy's action values, if each step pays its part of the gain's `margin`.

    The margin grows as the norm of the steps' weights, so a step costs in proportion to its own.
    """
    moments, sample = model.moments[0], model.sample
    weights = (model.solutions[0].weights - model.solutions[1].weights).sum(axis=0)
    cost = moments.gram @ weights
    reward = moments.reward - divide(margin, weights @ cost) * cost
    charged = dataclasses.replace(moments, reward=reward)
    return solve(charged, model.ridge, np.float64(sample.discount), sample.horizon).values


def _slopes(
    model: Model,
    coefficients: Float[np.ndarray, "H D"],
    steps: Int[np.ndarray, " B"],
    weight: Float[np.ndarray, " B"],
    lacking: Bool[np.ndarray, "B A"],
) -> Float[np.ndarray, "B A+1"]:
    """Return the weighted values of acting as logged and of each action. A lacking one is worst."""
    sample, x = model.sample, model.sample.episodes

    def of(steps: np.ndarray) -> np.ndarray:
        functions = model.basis(sample.inputs(x.state[steps]))
        own = np.arange(len(steps)), np.minimum(sample.step[steps], len(coefficients) - 1)
        always = (np.tile(y, (len(steps), 1)) for y in np.eye(x.num_actions))
        return np.stack([Pairs(functions, y).at(coefficients)[own] for y in always], axis=1)

    values = np.nan_to_num(np.concatenate(list(in_blocks(of, steps))))
    logged = np.take_along_axis(values, x.action[steps, None], axis=1)
    worst = min(values.min(), logged.min() - 2 * model.noise[0])
    options = np.hstack([logged, np.where(lacking, worst, values)])
    return divide(weight, weight.sum())[:, None] * options
