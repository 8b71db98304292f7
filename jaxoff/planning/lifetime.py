"""How long collected episodes are allowed to run, and the steps that they then give."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, divide, kernel, pytree
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.chain import Chain, induce, matrix, push
from jaxoff.solvers.linear.resolvent import resolvent

MAX_STEP_LIMIT = 10**9
_EXACT_STEPS, _STAGES = 256, 32
_GRAIN = 32  # Lengths are padded to a multiple of this, so that similar ones share compiled code.
_DENSE_ADVANTAGE = 8  # An entry of a matrix product is about this much cheaper than a scatter's.
_NEGLIGIBLE, _LONGEST_GUESS = 1e-3, 100_000

# Takes the mass that enters a stage to the visits during it, and the mass that leaves.
Advance = Callable[[Array], tuple[Array, Array]]


@pytree
class Lifetime:
    """The chance that an episode has not been cut off, by stage.

    Up to 256 steps, a stage is one step. A longer life has 32 stages of geometric length, each of
    which costs one solve however long it is; that blurs the cut, and the visits by about 1%.

    Attributes:
        uncut: The chance, for each stage.
        stage: The mean number of steps in a stage, or None if it is exactly one.
        kept: The chance that a step does not stop its episode: 1, but for simulated logs.
    """

    uncut: Float[Array, " L"]
    stage: Float[Array, ""] | None
    kept: Float[Array, ""]

    @classmethod
    def limited(cls, step_limit: int, kept: float = 1) -> Self:
        """Cut every episode after this many steps."""
        if step_limit > MAX_STEP_LIMIT:
            raise ValueError(f"step_limit is {step_limit:,}, and the limit is {MAX_STEP_LIMIT:,}")
        return cls._of(np.ones(min(step_limit, _EXACT_STEPS + 1)), step_limit, kept)

    @classmethod
    def like(cls, lengths: Int[Array, " N"], cut: Bool[Array, " N"], kept: float = 1) -> Self:
        """Cut episodes as these were, by the product-limit estimate, and all at the longest."""
        longest = max(int(lengths.max()), 1)
        cuts = np.bincount(lengths[cut], minlength=longest + 1)
        longer = len(lengths) - np.bincount(lengths, minlength=longest + 1).cumsum()
        return cls._of(np.cumprod(1 - divide(cuts, cuts + longer))[:-1], longest, kept)

    @classmethod
    def _of(cls, uncut: np.ndarray, steps: int, kept: float) -> Self:
        if steps <= _EXACT_STEPS:
            return cls(np.pad(uncut, (0, -steps % _GRAIN)), None, np.float64(kept))
        means = np.array([part.mean() for part in np.array_split(uncut, _STAGES)])
        return cls(means, np.float64(steps / _STAGES), np.float64(kept))


def episode_visits(
    mdp: MDP, behavior: Float[Array, "S A"], lifetime: Lifetime, discount: ArrayLike
) -> Float[Array, "S A"]:
    """Return the uses of each pair in one episode, with step t weighted by discount ** t."""
    dtype = behavior.dtype
    chain = dataclasses.replace(induce(mdp, behavior), discount=jnp.asarray(discount, dtype))
    advance = (
        _step(chain) if lifetime.stage is None else _stage(chain, lifetime.stage.astype(dtype))
    )

    def add(carry: tuple[Array, Array], uncut: Array) -> tuple[tuple[Array, Array], None]:
        during, after = advance(carry[0])
        return (after, carry[1] + uncut * during), None

    start = mdp.initial, jnp.zeros_like(mdp.initial)
    (_, states), _ = jax.lax.scan(add, start, lifetime.uncut.astype(dtype))
    return jnp.maximum(states, 0)[:, None] * behavior


def _step(chain: Chain) -> Advance:
    if len(chain.reward) ** 2 <= _DENSE_ADVANTAGE * chain.flow.size:
        dense = chain.discount * matrix(chain)
        return lambda mass: (mass, jnp.matmul(mass, dense, precision="highest"))
    # The derivative would otherwise keep a number for every cell and step.
    return jax.checkpoint(
        lambda mass: (mass, chain.discount * push(chain, mass)), prevent_cse=False
    )


def _stage(chain: Chain, steps: Float[Array, ""]) -> Advance:
    inverse = resolvent(dataclasses.replace(chain, discount=chain.discount * (1 - 1 / steps)))

    def advance(mass: Array) -> tuple[Array, Array]:
        during = inverse.apply_transposed(mass)
        return during, chain.discount / steps * push(chain, during)

    return advance


@kernel()
def natural_limit(mdp: MDP, policy: Float[Array, "S A"]) -> Int[Array, ""]:
    """Count the steps until a thousandth of episodes is left, with the discount as a stop."""
    mdp = on_device(mdp)
    chain = induce(mdp, policy)
    return jax.lax.while_loop(
        lambda x: (x[1].sum() > _NEGLIGIBLE) & (x[0] < _LONGEST_GUESS),
        lambda x: (x[0] + 1, chain.discount * push(chain, x[1])),
        (0, mdp.initial),
    )[0]
