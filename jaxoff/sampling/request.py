"""Checks what a sampler is asked for, and works out how long the episodes will be."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, concrete, kernel
from jaxoff.data.mdp import MDP, check_model
from jaxoff.data.policy import read_probabilities
from jaxoff.sampling import graph as graphs
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.chain import induce
from jaxoff.solvers.linear import resolvent
from jaxoff.solvers.quantity import from_start, traps
from jaxoff.solvers.reach import surely_ends


@dataclasses.dataclass(frozen=True)
class Request:
    """A checked model, behavior policy and step limit.

    Attributes:
        valid: False if traced inputs are invalid, or their episodes might never end.
    """

    mdp: MDP
    behavior: Float[Array, "S A"]
    step_limit: int | None
    graph: graphs.Graph
    legend: graphs.Legend
    valid: Bool[Array, ""]

    @property
    def length_bound(self) -> float:
        """A free bound on the mean episode length; infinite if nothing is known."""
        discount = float(self.mdp.discount) if concrete(self.mdp.discount) else 1.0
        return min(1 / (1 - discount) if discount < 1 else np.inf, self.step_limit or np.inf)

    @functools.cached_property
    def lengths(self) -> tuple[float, float]:
        """The mean episode length from the start, and from the state where it is longest.

        It takes a solve. For traced inputs, or if that fails, both are `length_bound`.
        """
        if not concrete(self.mdp, self.behavior):
            return self.length_bound, self.length_bound
        with jax.ensure_compile_time_eval():
            mean, longest = np.asarray(_lengths(self.mdp, self.behavior), float)
        return float(np.fmin(mean, self.length_bound)), float(np.fmin(longest, self.length_bound))


def read_request(mdp: MDP, behavior: ArrayLike, step_limit: int | None) -> Request:
    """Check the inputs, and build their graph."""
    check_model(mdp)
    behavior, valid = read_probabilities(behavior, mdp.available, mdp.probability.dtype, "behavior")
    step_limit = checks.limit("step_limit", step_limit)
    mdp, behavior = jax.tree.map(_plain, (mdp, behavior))
    message = "this model was built from invalid traced data; build it outside jit to see why"
    valid &= checks.require((mdp.discount >= 0) & (mdp.discount <= 1), message)
    if step_limit is None and not (concrete(mdp.discount) and _below_one(mdp)):
        valid &= _check_ending(mdp, behavior)
    return Request(mdp, behavior, step_limit, *graphs.build(mdp, behavior, step_limit), valid)


def _plain(x: Array) -> Array:
    return np.asarray(x) if concrete(x) else _undifferentiable(x)


@jax.custom_jvp
def _undifferentiable(x: Array) -> Array:
    """Return `x`, and raise if a derivative is taken through it, which would come out as 0."""
    return x


@functools.partial(_undifferentiable.defjvp, symbolic_zeros=True)
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if isinstance(tangents[0], SymbolicZero) or tangents[0].dtype == jax.dtypes.float0:
        return primals[0], tangents[0]
    raise TypeError(
        "a sample cannot be differentiated with respect to the model or the behavior that drew it: "
        "counts are whole numbers, so the derivative would be 0 although their mean moves. To hold "
        "the data fixed, pass jax.lax.stop_gradient(mdp) and jax.lax.stop_gradient(behavior) to "
        "the sampler. For the slope of an estimate's error, use jo.derivatives.asymptotic_variance"
    )


def _below_one(mdp: MDP) -> bool:
    return bool(np.asarray(mdp.discount, jax.dtypes.canonicalize_dtype(mdp.probability.dtype)) < 1)


def _check_ending(mdp: MDP, behavior: Array) -> Bool[Array, ""]:
    if not concrete(mdp, behavior):
        return _ends(mdp, behavior)
    with jax.ensure_compile_time_eval():
        trapped = np.asarray(traps(mdp, behavior))
    return checks.require(
        ~trapped,
        "at discount 1 the behavior never ends once it reaches state {0}; use a discount below 1, "
        "or set step_limit",
    )


@kernel()
def _ends(mdp: MDP, behavior: Array) -> Bool[Array, ""]:
    mdp = on_device(mdp)
    return from_start(mdp, surely_ends(induce(mdp, behavior)))


@kernel()
def _lengths(mdp: MDP, behavior: Array) -> Float[Array, " 2"]:
    mdp = on_device(mdp)
    inverse = resolvent(induce(mdp, behavior))
    lengths = inverse.apply((~mdp.terminal).astype(mdp.initial.dtype)) * inverse.ends
    both = jnp.stack([(mdp.initial * lengths).sum(), lengths.max()])
    return jnp.where(from_start(mdp, inverse.trusted), both, jnp.nan)
