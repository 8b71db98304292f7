"""The estimate on a user's own basis, as a kernel for `jit`, `vmap` and `grad`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.features.system import Moments, Pairs, Solution, solve
from jaxoff.intervals.analysis import sampling_error
from jaxoff.intervals.corrections import bessel
from jaxoff.runtime import Array, ArrayLike, divide, kernel, promoting, pytree

_BLOCK = 2**14
_solve = kernel("horizon")(solve)


@pytree
class Steps:
    """T logged steps, with the episodes end to end. An observation may be any tree of arrays.

    Attributes:
        observation: What was seen before each step.
        action: What was done, numbered from 0.
        reward: What it paid.
        next_observation: What was seen after it. Any finite value will do after a termination.
        terminated: Whether the step ended its episode. A cut episode just has no more steps.
        first: Whether it began an episode. These steps give the starts.
        mask: Which steps count, if some are padding.
    """

    observation: Any
    action: Int[Array, " T"]
    reward: Float[Array, " T"]
    next_observation: Any
    terminated: Bool[Array, " T"]
    first: Bool[Array, " T"]
    mask: Bool[Array, " T"] | None = None


@pytree
class Estimate:
    """A policy's value in the linear model. Its interval takes the basis to be rich enough.

    Attributes:
        value: The estimate.
        stderr: Its standard error, from the differences between episodes.
        lower: The lower end of its approximate interval.
        upper: The upper end.
        coefficients: The action values at the start are `coefficients @ basis(observation)`.
        weights: Each step's weight. Their sum is the policy's expected discounted number of steps.
    """

    value: Float[Array, ""]
    stderr: Float[Array, ""]
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    coefficients: Float[Array, "A K"]
    weights: Float[Array, " T"]


class _Block(NamedTuple):
    taken: Pairs
    following: Pairs
    start: Pairs
    reward: Float[Array, " B"]


@promoting
def estimate(
    steps: Steps,
    basis: Callable[[Any], Array],
    policy: Callable[[Any], Array],
    discount: ArrayLike,
    *,
    ridge: ArrayLike = 0,
    horizon: int | None = None,
    confidence: float = 0.95,
) -> Estimate:
    """Estimate a policy's value from one linear Bellman system, which is also known as LSTD-Q.

    It is right if the action values lie in the span of the basis, or if the ratio of the policy's
    occupancy to the log's does. With a one-hot basis and no ridge it is the table's estimate. The
    steps go through in blocks, so memory follows the basis. The value is differentiable in whatever
    `basis` and `policy` close over. A system without a solution raises, or if traced gives NaN.

    Args:
        steps: The log.
        basis: Takes one observation to K numbers, such as a network's last layer and a constant.
            Each action gets its own coefficients for them.
        policy: Takes one observation to the probabilities of the A actions.
        discount: From 0 to 1.
        ridge: Is added to the diagonal of the sum over steps. Its first-order bias is taken off.
        horizon: Count only this many steps.
        confidence: The interval's level.

    >>> x = jnp.linspace(0, 1, 100)
    >>> action, ends = jnp.arange(100) % 2, jnp.ones(100, bool)
    >>> steps = jo.features.Steps(x, action, action * x, x, terminated=ends, first=ends)
    >>> line, treat = (lambda x: jnp.array([1, x])), (lambda x: jnp.array([0.0, 1.0]))
    >>> round(float(jo.features.estimate(steps, line, treat, 1.0).value), 3)
    0.5
    """
    horizon, confidence = checks.limit("horizon", horizon), checks.confidence_level(confidence)
    steps, dtype, valid = _checked(steps, basis, policy)
    valid &= checks.scalar("ridge", ridge, 0, np.inf, "[)") >= 0
    discount = jnp.asarray(checks.discount_factor(discount, valid), dtype)
    block = functools.partial(_block, basis, policy, dtype, steps.first.sum())
    parts, size = _in_blocks(steps), len(steps.reward)
    moments = _summed(lambda x: _moments(block(x)), parts)
    # A function that is 0 on every step gets a coefficient of 0, and must not be needed.
    idle = (jnp.diag(moments.gram) == 0) & (ridge == 0)
    solution = _solve(moments, jnp.diag(ridge + idle.astype(dtype)), discount, horizon=horizon)
    needed = (idle & ((moments.start != 0) | (solution.weights != 0).any(axis=0))).any()
    value = jnp.where(needed, jnp.nan, solution.value)
    checks.require(
        jnp.isfinite(value),
        "the linear system has no solution: the basis is redundant, the policy takes an action "
        "where the log never does, or it never ends. Give a ridge, or a discount below 1",
    )
    terms = jax.lax.map(jax.checkpoint(lambda x: _terms(block(x), solution, discount)), parts)
    weights, influence, start = (x.ravel()[:size] for x in terms)
    influence += start - divide(steps.first * start.sum(), steps.first.sum())
    episode = jnp.maximum(steps.first.cumsum() - 1, 0)
    sums = jnp.zeros_like(influence).at[episode].add(influence)
    count = steps.first.sum()
    error = sampling_error(sums * jnp.sqrt(bessel(count.astype(dtype))), count, confidence)
    actions = jax.eval_shape(block, jax.tree.map(lambda x: x[0], parts)).taken.actions.shape[1]
    return Estimate(
        value, jnp.sqrt(error.variance) + 0 * value, value - error.margin[0],
        value + error.margin[1], solution.values[0].reshape(actions, -1), weights,
    )  # fmt: skip


def _checked(steps: Steps, basis: Callable, policy: Callable) -> tuple[Steps, Any, Array]:
    if not isinstance(steps, Steps):
        raise TypeError(f"expected jo.features.Steps, got {type(steps).__name__}")
    steps = jax.tree.map(jnp.asarray, steps)
    lengths = {x.shape[0] if x.ndim else None for x in jax.tree.leaves(steps)}
    if len(lengths) != 1 or steps.reward.ndim != 1 or not len(steps.reward):
        raise ValueError(f"the arrays of Steps must share one leading axis, but have {lengths}")
    one = jax.tree.map(lambda x: x[0], steps.observation)
    functions, actions = (
        jax.eval_shape(lambda x, f=f: jnp.asarray(f(x)), one) for f in (basis, policy)
    )
    for name, found in ("basis", functions), ("policy", actions):
        if found.ndim != 1:
            raise ValueError(
                f"{name} gives shape {found.shape} for one observation; expected 1 axis"
            )
    mask = jnp.ones(len(steps.reward), bool) if steps.mask is None else steps.mask.astype(bool)
    steps = dataclasses.replace(steps, mask=mask, first=steps.first.astype(bool) & mask)
    message = f"action[{{at}}] is {{value}}, but the policy has {len(actions)} actions"
    lawful = ((steps.action >= 0) & (steps.action < len(actions))) | ~mask
    valid = checks.require(lawful, message, steps.action)
    law = jax.vmap(lambda x: jnp.asarray(policy(x)))(steps.observation)
    lawful = ((law >= 0).all(axis=1) & (abs(law.sum(axis=1) - 1) < 1e-3)) | ~mask
    valid &= checks.require(
        lawful, "the policy's probabilities in step {at} are not a distribution"
    )
    valid &= checks.require(steps.first.any(), "no step is the first of its episode")
    return steps, jnp.result_type(float, functions.dtype, steps.reward), valid


def _in_blocks(steps: Steps) -> Steps:
    """Give every array a leading axis of blocks, by padding with masked copies of the last step."""
    size = len(steps.reward)
    number = -(-size // _BLOCK)
    index = np.arange(number * -(-size // number)).reshape(number, -1)
    parts = jax.tree.map(lambda x: x[np.minimum(index, size - 1)], steps)
    return dataclasses.replace(parts, mask=parts.mask & (index < size))


def _block(basis: Callable, policy: Callable, dtype: Any, starts: Array, steps: Steps) -> _Block:
    def pairs(observation: Any, weight: Array) -> Pairs:
        functions, law = jax.vmap(
            lambda x: (jnp.asarray(basis(x), dtype), jnp.asarray(policy(x), dtype))
        )(observation)
        return Pairs(functions, weight[:, None] * law)

    assert steps.mask is not None
    start = pairs(steps.observation, (steps.first & steps.mask).astype(dtype) / starts)
    taken = jax.nn.one_hot(steps.action, start.actions.shape[1], dtype=dtype) * steps.mask[:, None]
    following = pairs(steps.next_observation, ~steps.terminated.astype(bool))
    return _Block(Pairs(start.basis, taken), following, start, steps.reward.astype(dtype))


def _moments(x: _Block) -> Moments:
    paid = x.taken._replace(actions=x.taken.actions * x.reward[:, None])
    return Moments(
        x.taken.cross(x.taken), x.taken.cross(x.following), paid.total(), x.start.total()
    )


def _summed(function: Callable[[Steps], Moments], parts: Steps) -> Moments:
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts))

    def add(total: Moments, part: Steps) -> tuple[Moments, None]:
        return jax.tree.map(jnp.add, total, jax.checkpoint(function)(part)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), parts)[0]


def _terms(x: _Block, solution: Solution, discount: Array) -> tuple[Array, Array, Array]:
    """Return each step's weight, its influence, and its start's part of the value."""
    weights = x.taken.at(solution.weights)
    errors = solution.errors(x.taken, x.following, x.reward, discount)
    return (
        weights.sum(axis=1),
        (weights * errors).sum(axis=1),
        x.start.at(solution.values[:1])[:, 0],
    )
