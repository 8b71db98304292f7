"""Reads a policy: [S, A] probabilities, or [S] actions."""

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, cast, concrete, divide, kernel, namespace


def read_policy(
    policy: ArrayLike, available: Bool[Array, "S A"], dtype: np.dtype, name: str = "policy"
) -> tuple[Array, Bool[Array, ""]]:
    """Check a policy, and return it in the form that it came in, with a flag.

    Rows of terminal states are ignored: they come back as zeros.
    """
    policy = checks.numeric(name, policy, available.shape, available.shape[:1])
    # Under a bare `vmap` or `grad`, dispatching each check alone takes milliseconds.
    check = _checked if concrete(policy, available) else _compiled
    return check(policy, available, np.dtype(dtype), name)


def _checked(
    policy: Array, available: Bool[Array, "S A"], dtype: np.dtype, name: str
) -> tuple[Array, Bool[Array, ""]]:
    live = available.any(axis=1)
    if policy.ndim == 2:
        policy, valid = checks.distributions(name, policy, dtype, live)
        used = policy > 0
    else:
        policy = checks.integers(name, namespace(policy, live).where(live, policy, 0 * policy))
        valid = checks.in_range(name, policy, available.shape[1])
        policy = cast(policy.clip(0, available.shape[1] - 1), np.int32)
        used = as_probabilities(policy, available.shape[1], dtype) > 0
    message = name + " uses action {1} in state {0}, where it is not available"
    return policy, valid & checks.require(~used | available | ~live[:, None], message)


_compiled = kernel("dtype", "name")(_checked)


def as_probabilities(policy: Array, num_actions: int, dtype: np.dtype) -> Float[Array, "S A"]:
    """Return either form of a policy as probabilities."""
    if policy.ndim == 1:
        policy = policy[:, None] == np.arange(num_actions)[None]
    return cast(policy, dtype)


def read_probabilities(
    policy: ArrayLike, available: Bool[Array, "S A"], dtype: np.dtype, name: str = "policy"
) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    """Check a policy, and return it as probabilities that are 0 in terminal states."""
    policy, valid = read_policy(policy, available, dtype, name)
    return as_probabilities(policy, available.shape[1], dtype) * available, valid


def uniform(available: Bool[Array, "S A"]) -> Float[Array, "S A"]:
    """Return the policy that gives each state's actions equal shares."""
    return divide(available, available.sum(axis=1, keepdims=True))
