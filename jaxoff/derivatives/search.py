"""A gradient search for the model, within an error budget, that moves the value most."""

import dataclasses
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP, Background
from jaxoff.robust.l1 import l1_ball
from jaxoff.runtime import Array, ArrayLike, bisect, cast, divide, kernel, promoting, pytree
from jaxoff.solvers.backup import ending_probability
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import computed, solved_values
from jaxoff.solvers.evaluation import occupancy, value

if TYPE_CHECKING:
    import optax

# A change of the model. The first part is the mass taken from each cell, as a share of what its
# pair may move. The second is the distribution of where it goes: the states, then termination.
Move = tuple[Float[Array, "R K"], Float[Array, " S+1"]]


@pytree
class Search:
    """The result of `worst_model`.

    Attributes:
        mdp: The model found. It is within the budget, however few steps were taken.
        value: The policy's value in it. This is attained, so it lies inside the exact bound of
            `jo.robust.evaluate`, and certifies nothing.
        history: The value before each step.
    """

    mdp: MDP
    value: Float[Array, ""]
    history: Float[Array, " iterations"]


@promoting
def error_budget(
    mdp: MDP, policy: ArrayLike, alpha: ArrayLike, beta: ArrayLike
) -> Float[Array, "S A"]:
    """Return Lemma 2's allowance for each row's L1 error: alpha / (discount x occupancy^beta).

    The lemma's rows hold the discount as a factor and the model's do not, hence the division. The
    result is at most 2, which leaves a row free.

    >>> jo.derivatives.error_budget(jo.envs.figure_one(0.25), [0, 0], 1.0, 0.5).tolist()
    [[0.5], [2.0]]
    """
    alpha, beta = checks.scalar("alpha", alpha, 0, jnp.inf), checks.scalar("beta", beta, 0, 1)
    valid, uses = alpha + beta >= 0, occupancy(mdp, policy)
    alpha, beta, discount = (jnp.asarray(x, uses.dtype) for x in (alpha, beta, mdp.discount))
    scale = discount * jnp.where(uses == 0, beta == 0, jnp.where(uses == 0, 1, uses) ** beta)
    return jnp.where(valid, jnp.where(alpha >= 2 * scale, 2, alpha / scale), jnp.nan)


@promoting
def worst_model(
    mdp: MDP,
    policy: ArrayLike,
    radius: ArrayLike,
    *,
    side: Literal["lower", "upper"] = "lower",
    num_iterations: int = 100,
    optimizer: "optax.GradientTransformation | None" = None,
) -> Search:
    """Search the set `jo.robust.l1_ball(mdp, radius)` by projected gradient steps.

    The variables are the mass taken from each outcome and one law of where it goes. The optimum
    has that form, so the search stays sparse. It descends the mean value of all states, which has
    the same optimum as the start's and no plateau where a state is out of reach, with each
    pair's gradient rescaled, since occupancies span many orders of magnitude.

    Args:
        mdp: The centre, with a discount below 1. Mean rewards stay as they are.
        policy: [S, A] probabilities or [S] actions.
        radius: The L1 distance that each row may move: one number, or [S, A] as from
            `error_budget`.
        side: Whether to lower the value or to raise it.
        num_iterations: How many gradient steps to take.
        optimizer: By default `optax.sgd`, with a rate that grows from 0.1 until it settles
            near ties. One that rescales each coordinate, as Adam does, does not suit a projection.

    >>> mdp = jo.envs.figure_one(0.5, discount=0.5)
    >>> print(f"{jo.derivatives.worst_model(mdp, [0, 0], 1.0, side='upper').value:.3f}")
    2.000
    """
    checks.one_of("side", side, "lower", "upper")
    ball = l1_ball(mdp, radius)
    valid = checks.require(mdp.discount < 1, "the search needs a discount below 1")
    iterations = checks.whole_number("num_iterations", num_iterations, 1)
    mdp, search = ball.mdp, _Descent(iterations, optimizer)
    allowance = cast(ball.radius / 2, mdp.probability.dtype)
    sign = 1 if side == "lower" else -1
    found, move, history = computed(search, mdp, {"policy": policy}, allowance, sign, valid=valid)
    return Search(_result(mdp, allowance, move), found, history)


@dataclasses.dataclass(frozen=True)
class _Descent:
    """The search's settings. Equal ones share compiled code."""

    num_iterations: int
    optimizer: "optax.GradientTransformation | None"

    def __call__(
        self, mdp: MDP, policy: Array, allowance: Array, sign: Array
    ) -> tuple[tuple, Bool[Array, ""]]:
        import optax

        mdp, policy, allowance = _without_derivative((mdp, policy, allowance))
        room, eps = mdp.layout.per_cell(allowance), float(jnp.finfo(allowance.dtype).eps)
        rate = optax.exponential_decay(0.1, self.num_iterations, eps**-0.5)
        optimizer = self.optimizer or optax.sgd(rate)
        cap = divide(jnp.minimum(mdp.probability, room), room)
        allowed = jnp.append(jnp.ones(mdp.num_states, bool), (ending_probability(mdp) > 0).any())

        def objective(move: Move) -> tuple[Array, Array]:
            values, _ = solved_values(induce(_moved(mdp, allowance, move), policy), None)
            return sign * values.mean(), (mdp.initial * values).sum()

        def step(carry: tuple, _: None) -> tuple[tuple, Array]:
            move, state = carry
            # Moving a tiny extra mass keeps the gradient for its destination from vanishing.
            probe = move[0] + eps**2 * cap, move[1]
            (by_cell, by_target), now = jax.grad(objective, has_aux=True)(probe)
            gradient = _rescaled(mdp.layout, by_cell * (cap > 0), by_target, allowed)
            updates, state = optimizer.update(gradient, state, move)
            taken, law = jax.tree.leaves(optax.apply_updates(move, updates))
            law = optax.projections.projection_simplex(jnp.where(allowed, law, law.min() - 2))
            return ((_projected(mdp.layout, taken, cap), law / law.sum()), state), now

        move = 0 * cap, (allowed / allowed.sum()).astype(cap.dtype)
        start = move, optimizer.init(move)
        (move, _), history = jax.lax.scan(step, start, length=self.num_iterations)
        found = value(_moved(mdp, allowance, move), policy)
        return (found, move, history), jnp.isfinite(found)


@jax.custom_jvp
def _without_derivative(inputs: tuple) -> tuple:
    return inputs


@_without_derivative.defjvp
def _refuse(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError("the search has no derivative; differentiate jo.robust.evaluate")


def _moved(mdp: MDP, allowance: Array, move: Move) -> MDP:
    taken, law = mdp.layout.per_cell(allowance) * move[0], move[1]
    moved, left = mdp.layout.per_pair(taken), mdp.probability - taken
    laws = jnp.stack([law[:-1], jnp.full_like(law[:-1], 1 / mdp.num_states)])
    weight = jnp.stack([moved, moved * law[-1]], axis=-1)
    return dataclasses.replace(
        mdp,
        probability=left - jax.lax.stop_gradient(jnp.minimum(left, 0)),
        pair_reward=mdp.reward,
        cell_reward=None,
        background=Background(laws, jnp.array([False, True]), weight),
    )


@kernel()
def _result(mdp: MDP, allowance: Array, move: Move) -> MDP:
    """Return the changed model with its background distributions normalised.

    The search leaves them unnormalised, since normalising would hide part of its gradient.
    """
    mdp = _moved(mdp, allowance, move)
    assert mdp.background is not None
    laws, weight = mdp.background.probability, mdp.background.weight
    total = laws.sum(axis=1)
    laws = jnp.where(total[:, None] > 0, divide(laws, total[:, None]), 1 / mdp.num_states)
    background = Background(laws, mdp.background.terminated, weight * total[None, None])
    return dataclasses.replace(mdp, background=background)


def _rescaled(layout: Layout, by_cell: Array, by_target: Array, allowed: Array) -> Move:
    by_target = jnp.where(allowed, by_target - by_target[0], 0)
    largest = layout.per_cell(layout.per_pair(jnp.abs(by_cell), "max"))
    return divide(by_cell, largest), divide(by_target, jnp.abs(by_target).max())


def _projected(layout: Layout, taken: Array, cap: Array) -> Float[Array, "R K"]:
    """Return the nearest point with 0 <= taken <= cap and each pair's sum at most 1."""

    def lowered(level: Array) -> Array:
        return jnp.clip(taken - layout.per_cell(level), 0, cap)

    def fits(level: Array) -> Array:
        return layout.per_pair(lowered(level)) <= 1

    top = jnp.maximum(layout.per_pair(taken, "max"), 0)
    return lowered(bisect(fits, 0 * top, top, jnp.finfo(top.dtype).nmant)[1])
