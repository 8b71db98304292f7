"""A gradient search for the behavior policy whose visits cost least, within two constraints."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP
from jaxoff.planning.lifetime import Lifetime, episode_visits
from jaxoff.runtime import Array, ArrayLike, cast, divide, kernel, pytree
from jaxoff.solvers.backup import on_device

ITERATIONS = 200
_RATE = 0.5
_COVER = 0.02
_PENALTY, _DUAL_RATE, _MARGIN = 0.2, 0.04, 0.002


class Cost(Protocol):
    """A pytree that prices one episode's visits."""

    def log_cost(self, visits: Float[Array, "S A"]) -> Float[Array, ""]:
        """Return the logarithm of something proportional to the episodes needed."""


@pytree
class Limits:
    """What a behavior policy may do.

    Attributes:
        floor: The least probability of each action.
        free: The actions that may have more.
        cover: In each state, the share of the rest that the search leaves to the target.
        max_loss: The most discounted return that an episode may earn less than the target's.
    """

    floor: Float[Array, "S A"]
    free: Bool[Array, "S A"]
    cover: Float[Array, " S"]
    max_loss: Float[Array, ""] | None


@pytree
class Candidate:
    """A behavior policy, with one episode's visits, their log cost, and its discounted return.

    `occupancy` holds the same visits, discounted.
    """

    behavior: Float[Array, "S A"]
    visits: Float[Array, "S A"]
    log_cost: Float[Array, ""]
    earned: Float[Array, ""]
    occupancy: Float[Array, "S A"]


def read_limits(mdp: MDP, exploration: ArrayLike, max_loss: ArrayLike) -> tuple[Limits, Array]:
    """Check the constraints, and return them with a flag."""
    dtype, widest = mdp.probability.dtype, mdp.available.sum(axis=1).max()
    least = cast(checks.numeric("exploration", exploration, ()), dtype)
    message = "exploration is {value}; expected a probability from 0 to 1 / the number of actions"
    valid = checks.require((least >= 0) & (least * widest <= 1 + 1e-7), message, least)
    if max_loss is not None:
        max_loss = cast(checks.scalar("max_loss", max_loss, 0, np.inf, "[)"), dtype)
        valid &= max_loss >= 0
    cover = np.full(mdp.num_states, _COVER, dtype)
    return Limits(least * mdp.available, mdp.available, cover, max_loss), valid


@kernel("num_iterations")
def search(
    mdp: MDP,
    cost: Cost,
    lifetime: Lifetime,
    limits: Limits,
    rivals: Float[Array, "C S A"],
    num_iterations: int = ITERATIONS,
) -> tuple[Candidate, Candidate, Bool[Array, ""]]:
    """Return the best policy that met the limits, the measured `rivals`, and whether any did.

    The first rival is the target. The rivals compete too, so the result is no worse than any of
    them that meets the limits and takes every action of the target's.
    """
    mdp = on_device(mdp)
    rivals = rivals.astype(mdp.probability.dtype)
    target, max_loss = rivals[0], limits.max_loss

    def measure(behavior: Array) -> Candidate:
        uses, occupancy = (
            episode_visits(mdp, behavior, lifetime, x) for x in (lifetime.kept, mdp.discount)
        )
        earned = (occupancy * mdp.reward).sum()
        return Candidate(behavior, uses, cost.log_cost(uses), earned, occupancy)

    least, scale = None, jnp.ones((), target.dtype)
    if max_loss is not None:  # A limit of 0 has no size, so the rivals' returns set a scale too.
        earned = jax.lax.map(lambda x: measure(x).earned, rivals)
        least, scale = earned[0] - max_loss, jnp.maximum(max_loss, 0.05 * jnp.ptp(earned))
    own = (
        _floored(limits, _excess(limits, target)),
        _descend(measure, limits, target, least, scale, num_iterations),
    )
    everyone = jax.lax.map(measure, jnp.concatenate([rivals, jnp.stack(own)]))
    least = None if max_loss is None else everyone.earned[0] - max_loss
    lawful = jnp.append(_lawful(limits, rivals), jnp.ones(len(own), bool))
    scores = jnp.where(lawful, _score(everyone, least), jnp.inf)
    best = jax.tree.map(lambda x: x[scores.argmin()], everyone)
    return best, jax.tree.map(lambda x: x[: len(rivals)], everyone), scores.min() < jnp.inf


def _lawful(limits: Limits, rivals: Float[Array, "C S A"]) -> Bool[Array, " C"]:
    floor = limits.floor[None]
    allowed = (rivals >= floor) & (limits.free[None] | (rivals <= floor))
    return (allowed & ((rivals > 0) | (rivals[:1] == 0))).all(axis=(1, 2))


def _descend(
    measure: Callable[[Array], Candidate],
    limits: Limits,
    target: Float[Array, "S A"],
    least: Float[Array, ""] | None,
    scale: ArrayLike,
    num_iterations: int,
) -> Float[Array, "S A"]:
    """Run Adam on an augmented Lagrangian, and keep the best policy that earned at `least`."""
    import optax

    optimizer = optax.adam(optax.cosine_decay_schedule(_RATE, num_iterations, 0.02), b1=0.7, b2=0.9)
    own, share = _excess(limits, target), limits.cover[:, None]

    def objective(logits: Array, price: Array) -> tuple[Array, tuple[Candidate, Array]]:
        chosen = jax.nn.softmax(jnp.where(limits.free, logits, -1e9), axis=1) * limits.free
        now = measure(_floored(limits, share * own + (1 - share) * chosen))
        short = 0 * price if least is None else divide(least - now.earned, scale) + _MARGIN
        penalty = jnp.maximum(price + _PENALTY * short, 0) ** 2 / (2 * _PENALTY)
        return now.log_cost + penalty, (now, short)

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        logits, state, price, best, record = carry
        gradient, (now, short) = jax.grad(objective, has_aux=True)(logits, price)
        updates, state = optimizer.update(gradient, state, logits)
        price, score = jnp.maximum(price + _DUAL_RATE * short, 0), _score(now, least)
        best, record = jnp.where(score < record, now.behavior, best), jnp.minimum(score, record)
        return (optax.apply_updates(logits, updates), state, price, best, record), None

    logits, zero = jnp.log(own + 0.1), jnp.zeros((), target.dtype)
    start = logits, optimizer.init(logits), zero, _floored(limits, own), zero + jnp.inf
    return jax.lax.scan(step, start, length=num_iterations)[0][3]


def _score(candidate: Candidate, least: Float[Array, ""] | None) -> Array:
    allowed = ~jnp.isnan(candidate.log_cost) & (least is None or candidate.earned >= least)
    return jnp.where(allowed, candidate.log_cost, jnp.inf)


def _excess(limits: Limits, policy: Float[Array, "S A"]) -> Float[Array, "S A"]:
    """Return the law of what a policy has above the floor."""
    excess = jnp.maximum(policy - limits.floor, 0)
    return divide(excess, excess.sum(axis=1, keepdims=True))


def _floored(limits: Limits, law: Float[Array, "S A"]) -> Float[Array, "S A"]:
    """Give each action its floor, and share out the rest by `law`."""
    spare = jnp.maximum(1 - limits.floor.sum(axis=1, keepdims=True), 0)
    return limits.floor + spare * divide(law, law.sum(axis=1, keepdims=True))
