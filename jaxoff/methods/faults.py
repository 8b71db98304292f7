"""Tells the mistakes in a user's method from datasets that cannot be solved, and names them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.checks import read_policy
from jaxoff.methods.method import Dataset, Method, ModelOutcome, Outcome
from jaxoff.runtime import Array

# An estimate is finite or NaN, which leaves these two to carry a fault out of compiled code.
_BAD_ROWS, _BAD_POLICY = np.inf, -np.inf
_FAULTS = {
    _BAD_ROWS: "gave transitions that are no distribution. Each pair's Rows.probability and "
    "Rows.uniform must sum to 1, or to 0, with nothing negative or NaN: divide by counts.outcomes, "
    "which is 0 for an unseen pair. jo.estimate(counts, ..., estimator=...) names the pair",
    _BAD_POLICY: "chose a policy whose rows do not sum to 1, or that takes an unavailable action",
}
NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_WITHHELD = {
    "episodes": "the Method does not have needs_episodes=True",
    "reward": "of estimate_reward, an observation, or rewards that depend on the outcome",
    "initial": "of estimate_initial",
}


def outcome_of(method: Method, data: Dataset) -> Outcome:
    """Trace a method, and explain the errors that come of the way in which a study calls it."""
    try:
        outcome = method.run(data)
    except NOT_TRACEABLE as error:
        raise TypeError(
            f"{method.name} runs under jit and vmap, so it cannot read its data in Python. Use "
            "jax.numpy in place of NumPy, and jnp.where in place of an `if` or a boolean index"
        ) from error
    except (AttributeError, TypeError) as error:
        for name, cause in _WITHHELD.items():
            if "NoneType" in str(error) and getattr(data, name) is None:
                error.add_note(f"In {method.name}, Dataset.{name} is None, because {cause}.")
        raise
    if not isinstance(outcome, Outcome):
        kind = "a bare array" if hasattr(outcome, "shape") else type(outcome).__name__
        raise TypeError(f"{method.name} must return jo.methods.Outcome, got {kind}")
    return outcome


def marked(estimate: Float[Array, ""], outcome: Outcome, data: Dataset) -> Float[Array, ""]:
    """Replace the estimate by the mark of any fault, for `check_faults` to find."""

    def mark(sound: Bool[Array, ""], fault: float) -> Float[Array, ""]:
        return jnp.where(data.counts.valid & ~sound, fault, estimate)

    if isinstance(outcome, ModelOutcome):
        return mark(outcome.proper, _BAD_ROWS)
    if outcome.policy is not None:
        _, valid = read_policy(outcome.policy, data.counts.layout.available, data.target.dtype)
        return mark(valid | ~jnp.isfinite(outcome.value), _BAD_POLICY)
    return estimate


def check_faults(estimates: Float[np.ndarray, "... M"], names: Sequence[str]) -> None:
    """Raise at a mark. Leaving such datasets out would judge a method on those that suit it."""
    for index in np.argwhere(np.isinf(estimates))[:1]:
        raise ValueError(f"{names[index[-1]]} {_FAULTS[estimates[tuple(index)]]}")
