"""Searches for a shallow tree that improves on the logged behavior, by policy iteration."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.features.model import Model, fit, learn
from jaxoff.features.sample import Sample, in_blocks
from jaxoff.features.support import unsupported
from jaxoff.features.system import Pairs
from jaxoff.features.trees import Leaf, grow

MAX_ROWS = 2**14  # A tree is grown on at most this many steps.
_ROUNDS = 3


def propose(
    sample: Sample,
    steps: Int[np.ndarray, " B"],
    answers: Bool[np.ndarray, "B Q"],
    policy_of: Callable[[list[Leaf]], Float[np.ndarray, "S A"]],
    depth: int,
    seed: int,
    *,
    deterministic: bool,
) -> list[Leaf]:
    """Return the best tree found. A leaf's option is an action, or -1 for "as logged".

    `answers` are those of some `steps` to the questions that the tree may ask. The sample's one
    policy is the logged behavior. Where the log never shows an action, it has the worst value.
    """
    x, model = sample.episodes, fit(sample, learn(sample, seed))
    lacking = unsupported(sample, model.basis, seed)[x.state[steps]]
    weight = (sample.discount or 1) ** sample.step[steps] * (
        sample.step[steps] < (sample.horizon or np.inf)
    )
    one_step = sample.discount == 0 or x.terminated.all()
    tried: list[tuple[float, list[Leaf]]] = []
    for _ in range(1 if one_step else _ROUNDS):
        values = _action_values(model, steps)
        logged = np.take_along_axis(values, x.action[steps, None], axis=1)
        worst = min(values.min(), logged.min() - 2 * model.noise[0])
        gains = np.hstack([logged, np.where(lacking, worst, values)])[:, int(deterministic) :]
        grown = grow(answers, weight[:, None] * gains, depth)
        tree = [y._replace(option=y.option - (not deterministic)) for y in grown]
        if one_step or any(tree == y for _, y in tried):
            return max(tried, default=(0, tree), key=lambda y: y[0])[1]
        model = fit(dataclasses.replace(sample, policies=[policy_of(tree)]), model.basis)
        tried.append((np.nan_to_num(model.solutions[0].value, nan=-np.inf), tree))
        if np.isnan(model.solutions[0].value):
            break
    return max(tried, key=lambda y: y[0])[1]


def _action_values(model: Model, steps: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B A"]:
    sample, coefficients = model.sample, model.solutions[0].values

    def of(steps: np.ndarray) -> np.ndarray:
        functions = model.basis(sample.inputs(sample.episodes.state[steps]))
        own = np.arange(len(steps)), np.minimum(sample.step[steps], len(coefficients) - 1)
        always = (np.tile(y, (len(steps), 1)) for y in np.eye(sample.episodes.num_actions))
        return np.stack([Pairs(functions, y).at(coefficients)[own] for y in always], axis=1)

    return np.nan_to_num(np.concatenate(list(in_blocks(of, steps))))
