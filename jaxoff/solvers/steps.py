"""Policies and models that change with the step: reading them, and a policy's values in them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP, check_model
from jaxoff.runtime import Array, ArrayLike, concrete, fetched, namespace
from jaxoff.solvers.backup import lookahead, on_device
from jaxoff.solvers.chain import induce, pull, push
from jaxoff.solvers.horizon import recur

T = TypeVar("T")
Models: TypeAlias = MDP | Sequence[MDP]


def read_models(models: Models, horizon: int | None) -> tuple[MDP, MDP | None, int | None]:
    """Return the first step's model, a stack of them all if there is a list, and the horizon."""
    horizon = checks.limit("horizon", horizon)
    if not isinstance(models, list | tuple) or not any(isinstance(x, MDP) for x in models):
        check_model(models)
        return models, None, horizon  # type: ignore[return-value]
    for model in models:
        check_model(model)
    if len(sizes := sorted({model.available.shape for model in models})) > 1:
        raise ValueError(f"the models differ in their numbers of states and actions: {sizes}")
    if horizon not in (None, len(models)):
        raise ValueError(f"horizon is {horizon}, but there are models for {len(models)} steps")
    stack, xp = _stacked([fetched(model) for model in models]), namespace(models)
    discount = xp.where((stack.discount >= 0).all(), stack.discount[0], np.nan)
    return dataclasses.replace(at(stack, 0), discount=discount), stack, len(models)


def _stacked(models: Sequence[MDP]) -> MDP:
    forms = {(jax.tree.structure(x), *map(np.shape, jax.tree.leaves(x))) for x in models}
    if len(forms) > 1:
        models = [model.unshared() for model in models]
        rows, width = np.max([model.probability.shape for model in models], axis=0)
        models = [_padded(model, rows, width) for model in models]
    xp = namespace(models)
    return jax.tree.map(lambda *x: xp.stack(x), *models)


def _padded(mdp: MDP, rows: int, width: int) -> MDP:
    """Add cells without mass, to reach this shape."""
    xp, layout = namespace(mdp), mdp.layout
    added = (0, rows - len(mdp.probability)), (0, width - mdp.probability.shape[1])
    extra = 0 * mdp.probability if mdp.cell_reward is None else mdp.cell_reward
    next_state, terminated, probability, extra = (
        xp.pad(x, added) for x in (layout.next_state, layout.terminated, mdp.probability, extra)
    )
    layout = Layout(next_state, terminated, xp.pad(layout.spill, added[0]), layout.available)
    return dataclasses.replace(mdp, layout=layout, probability=probability, cell_reward=extra)


def at(stack: T, step: Int[Array, ""] | int) -> T:
    """Return one step's entry of a stack."""
    return jax.tree.map(lambda x: x[step], stack)


def changes_by_step(policy: Array, pairs: tuple[int, ...], horizon: int | None) -> bool:
    """Tell whether this is [H, S] actions or [H, S, A] probabilities, and not one fixed policy."""
    if policy.shape[1:] not in (pairs, pairs[:1]):
        return False
    if policy.shape != pairs:
        if len(policy) != horizon:
            raise ValueError(
                f"policy has shape {policy.shape}; expected {pairs} or {pairs[:1]}. A policy for "
                f"each of {len(policy)} steps needs horizon={len(policy)}"
            )
        return True
    if len(policy) != horizon or policy.dtype.kind not in "iu":
        return False
    # H, S and A are equal. The solvers return int32, so that surely means actions.
    if concrete(policy) and policy.dtype != np.int32 and (abs(policy).sum(axis=1) == 1).all():
        raise ValueError(
            "policy could be [S, A] probabilities, or an action for each step and state; pass "
            "floats for the first, or int32 for the second"
        )
    return True


def read_steps(
    policy: Array, available: Bool[Array, "*steps S A"], dtype: np.dtype
) -> tuple[Array, Bool[Array, ""]]:
    """Check each step's policy, as `checks.read_policy` does."""
    shape = (len(policy), *available.shape[-2:])
    available = namespace(available).broadcast_to(available, shape)
    if not concrete(policy, available):
        read = functools.partial(checks.read_policy, dtype=dtype)
        policy, valid = jax.vmap(read)(policy, available)
        return policy, valid.all()
    steps = enumerate(zip(policy, available, strict=True))
    read_ones = [checks.read_policy(*x, dtype, f"step {step}'s policy")[0] for step, x in steps]
    return np.stack(read_ones), np.True_


def _by_step(first: MDP, stack: MDP | None) -> Any:
    """Return a function from a step to its model, whose mean rewards are worked out only once."""

    def plain(mdp: MDP) -> MDP:
        return dataclasses.replace(mdp, pair_reward=mdp.reward, cell_reward=None)

    if stack is None:
        fixed = plain(first)
        return lambda _: fixed
    return functools.partial(at, jax.vmap(plain)(on_device(stack)))


def _values_from(step: int, first: MDP, stack: MDP | None, policy: Array) -> Float[Array, " S"]:
    model = _by_step(first, stack)

    def back_up(values: Array, done: Array) -> tuple[Array, None]:
        now = len(policy) - 1 - done
        chain = induce(model(now), policy[now])
        return chain.reward + chain.discount * pull(chain, values), None

    return recur(back_up, jnp.zeros_like(first.initial), len(policy) - step)[0]


def state_values(first: MDP, stack: MDP | None, policy: Array) -> tuple[Array, Array]:
    """Return the values before the first step, and whether they are finite."""
    values = _values_from(0, first, stack, policy)
    return values, jnp.isfinite(values).all()


def start_value(first: MDP, stack: MDP | None, policy: Array) -> tuple[Array, Array]:
    """Return the value from the first model's start distribution."""
    values, finite = state_values(first, stack, policy)
    return (first.initial * values).sum(), finite


def action_values(first: MDP, stack: MDP | None, policy: Array) -> tuple[Array, Array]:
    """Return the values of the first step's actions."""
    q = jnp.where(first.available, lookahead(first, _values_from(1, first, stack, policy)), 0)
    return q, jnp.isfinite(q).all()


def occupancy(first: MDP, stack: MDP | None, policy: Array) -> tuple[Array, Array]:
    """Return each pair's discounted number of uses, summed over the steps."""
    model = _by_step(first, stack)

    def advance(carry: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
        (states, uses), mdp = carry, model(step)
        weight = checks.as_probabilities(policy[step], mdp.num_actions, states.dtype)
        later = mdp.discount * push(induce(mdp, policy[step]), states)
        return (later, uses + states[:, None] * weight * mdp.available), None

    uses = recur(advance, (first.initial, jnp.zeros_like(first.pair_reward)), len(policy))[0][1]
    return uses, jnp.isfinite(uses).all()


def for_each_step(policy: ArrayLike, pairs: tuple[int, ...], horizon: int) -> Array:
    """Repeat a fixed policy for every step. One that changes already is left as it is."""
    if changes_by_step(policy, pairs, horizon):
        return policy
    policy = checks.numeric("policy", policy, pairs, pairs[:1])
    return namespace(policy).broadcast_to(policy, (horizon, *policy.shape))
