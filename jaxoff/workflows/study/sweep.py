"""The cases of a study: one problem under each of its behaviors and discounts."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_model
from jaxoff.methods.choices import optimal_outcome
from jaxoff.methods.task import Options, Task, make_task, told_of
from jaxoff.runtime import Array, ArrayLike, kernel
from jaxoff.runtime.devices import replicated
from jaxoff.runtime.memo import remembering
from jaxoff.sampling.graph import Legend, Request, read_request
from jaxoff.solvers.evaluation import value

Discounts = tuple[float, ...] | None


class Case(NamedTuple):
    """One behavior and one discount: what to sample, and what to score methods on."""

    request: Request
    task: Task


def read_behaviors(behavior: ArrayLike) -> tuple[tuple[str, ...] | None, list[Array]]:
    """Return the names of several behaviors, or None for a single one, and the policies."""
    if not isinstance(behavior, Mapping):
        behavior = checks.numeric("behavior", behavior)
        if behavior.ndim != 3:
            return None, [behavior]
        behavior = dict(enumerate(behavior))
    names = tuple(map(str, behavior))
    if not names or len(set(names)) < len(names):
        raise ValueError(f"behaviors need distinct names, got {list(names)}")
    return names, [checks.numeric(f"behavior {name}", x) for name, x in behavior.items()]


def read_discounts(discount: ArrayLike) -> Discounts:
    """Check the discounts that replace the model's, if any do."""
    if discount is None:
        return None
    discounts = checks.number("discount", discount, 0, 1)
    if discounts.ndim > 1 or not discounts.size:
        raise ValueError(f"discount has shape {discounts.shape}; expected a number or a list")
    return tuple(discounts.ravel().tolist())


def read_cases(
    mdp: MDP, behavior: ArrayLike, target: ArrayLike, discounts: Discounts, options: Options
) -> list[Case]:
    """Check a concrete problem, and return its cases with the discounts varying fastest."""
    check_model(mdp)
    (names, behaviors), target = read_behaviors(behavior), checks.numeric("target", target)
    models = [mdp] if discounts is None else [_discounted(mdp, x) for x in discounts]

    def request(model: MDP, policy: Array, like: Legend | None) -> Request:
        limit, stops = options.step_limit, options.discount_stops
        return read_request(model, policy, limit, np.float64, discount_stops=stops, like=like)

    like = None
    if len(behaviors) * len(models) > 1:
        # The mean case can take every arc that any case can. With its arcs, all have one shape.
        labels = [f"behavior {name}" for name in names] if names else ["behavior"]
        behaviors = [
            checks.read_probabilities(x, mdp.available, np.dtype(np.float64), label)[0]
            for x, label in zip(behaviors, labels, strict=True)
        ]
        middle = _discounted(mdp, float(np.mean([model.discount for model in models])))
        like = request(middle, np.mean(behaviors, axis=0), None).legend
    requests = [request(model, x, like) for x, model in itertools.product(behaviors, models)]
    return [Case(x, _task(x, target, options)) for x in requests]


def _discounted(mdp: MDP, discount: float) -> MDP:
    """Replace a concrete model's discount. An invalid model stays invalid."""
    return dataclasses.replace(mdp, discount=np.where(np.isnan(mdp.discount), np.nan, discount))


@remembering
def _task(request: Request, target: Array, options: Options) -> Task:
    return replicated(make_task(request, target, options, told_of(request.mdp, options))[0])


@kernel()
def optimum_and_baseline(mdp: MDP, behavior: Float[Array, "S A"]) -> Float[Array, " 2"]:
    """Return the optimal value and the behavior's, each NaN if there is none."""
    return jnp.stack([optimal_outcome(mdp).value, value(mdp, behavior)])


def checked_optimum_and_baseline(case: Case) -> tuple[float, float]:
    """Do the same for a concrete case, and raise if regret has no meaning in it."""
    if case.task.options.horizon is not None:
        raise ValueError("regret is measured without a horizon; drop it, or the choice of policy")
    optimum, baseline = optimum_and_baseline(case.request.mdp, case.request.behavior).tolist()
    if np.isnan(optimum):
        raise ValueError("regret needs the model's optimal value, and it has no finite one")
    return optimum, baseline
