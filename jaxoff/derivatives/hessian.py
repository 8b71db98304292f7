"""Second derivatives of the value with respect to the transitions."""

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_like, check_model, with_discount
from jaxoff.derivatives.gradient import TransitionGradient, model_gradient
from jaxoff.estimators.moments import cell_returns
from jaxoff.runtime import Array, ArrayLike, cast, promoting
from jaxoff.solvers.backup import lookahead
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import computed
from jaxoff.solvers.linear.resolvent import resolvent


@promoting
def hessian_product(mdp: MDP, policy: ArrayLike, direction: MDP | ArrayLike) -> TransitionGradient:
    """Return the rate at which the transition gradient changes along a direction.

    It is discount x (x' v + x v'), with x' and v' the rates of the occupancy and the values: four
    solves, and never the Hessian itself. At discount 1 every state must end under the policy.

    Args:
        mdp: The model.
        policy: [S, A] probabilities or [S] actions.
        direction: An [S, A, S] change of the transition table. Or, to stay sparse, another model,
            which stands for its rows and mean rewards minus those of `mdp`.

    >>> mdp, other = jo.envs.figure_one(0.5), jo.envs.figure_one(0.25)
    >>> jo.derivatives.hessian_product(mdp, [0, 0], other).row(0, 0).tolist()
    [4.0, 0.0]
    """
    check_model(mdp)
    if isinstance(direction, MDP):
        check_like("direction", direction, mdp.available.shape)
        valid = direction.discount >= 0
    else:
        direction = checks.numeric("direction", direction, (*mdp.available.shape, mdp.num_states))
        direction = cast(direction, mdp.probability.dtype)
        valid = checks.finite("direction", direction)
    factors = computed(_product, mdp, {"policy": policy}, direction, valid=valid)
    return TransitionGradient(mdp, *factors)


def _product(mdp: MDP, policy: Array, direction: MDP | Array) -> tuple[tuple, Bool[Array, ""]]:
    def slope(varied: MDP, policy: Array) -> tuple[Array, tuple]:
        chain = induce(varied, policy)
        inverse = resolvent(chain)
        values = inverse.apply(chain.reward)
        occupancy = inverse.apply_transposed(varied.initial)[:, None] * policy
        return (occupancy * _rate(mdp, direction, values)).sum(), (
            occupancy,
            values,
            inverse.trusted,
        )

    (_, (occupancy, values, trusted)), by = model_gradient(slope, mdp, policy)
    pairs = mdp.discount * jnp.stack([by["pair_reward"], occupancy])
    successors = jnp.stack([values, by["initial"]])
    solved = trusted.all() & jnp.isfinite(by["probability"]).all()
    return (pairs, successors, by["probability"]), solved


def _rate(mdp: MDP, direction: MDP | Array, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """Return how fast each pair's backup of fixed values changes along the direction."""
    if isinstance(direction, MDP):
        return lookahead(with_discount(direction, mdp.discount), values) - lookahead(mdp, values)
    later = mdp.discount * values
    cells = cell_returns(mdp, later) - mdp.layout.per_cell(mdp.reward - mdp.pair_reward)
    backup = TransitionGradient(mdp, jnp.ones_like(mdp.pair_reward)[None], later[None], cells)
    return (direction * backup.to_dense()).sum(axis=2)
