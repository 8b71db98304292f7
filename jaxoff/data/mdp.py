"""`MDP`, a finite Markov decision process, and the shared parts of an estimated one."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks, construct
from jaxoff.data.layout import MAX_CELLS, Layout, pack
from jaxoff.runtime import (
    Array,
    ArrayLike,
    concrete,
    divide,
    fetched,
    lookup,
    namespace,
    possible,
    promoting,
    pytree,
)


@pytree
class Pooled:
    """Next-state distributions pooled over each state's actions, which its pairs borrow from.

    Attributes:
        probability: Two distributions for each state, on the cells of all its actions. One sums to
            1 over the cells that continue, and the other over those that terminate.
        going_on: The probability mass that each pair takes from the continuing distribution.
        ending: The mass that it takes from the terminating one.
    """

    probability: Float[Array, "R K"]
    going_on: Float[Array, "S A"]
    ending: Float[Array, "S A"]


@pytree
class Background:
    """B distributions over all states that every pair can borrow from.

    They give an estimate full support at a cost of S numbers each.

    Attributes:
        probability: The distributions.
        terminated: Whether a transition drawn from each of them ends the episode.
        weight: The probability mass that each pair takes from each of them.
    """

    probability: Float[Array, "B S"]
    terminated: Bool[Array, " B"]
    weight: Float[Array, "S A B"]


@pytree
class MDP:
    """A finite Markov decision process. Build one with `from_dense` or `from_edges`.

    An available pair's cells, pooled mass and background mass sum to 1. Concrete data is held in
    NumPy arrays, so float64 survives with x64 off. A model built from invalid traced data has a
    NaN discount, which every result passes on.

    Attributes:
        layout: What each cell stands for, and which actions are available.
        probability: The probability of each cell.
        pair_reward: What a step pays whatever its outcome.
        cell_reward: What it pays on top of that for its outcome, if anything.
        initial: The start distribution.
        discount: From 0 to 1. A sampled step stops its episode with probability 1 - discount.
        pooled: Mass that an estimate takes from a state's other actions, if any.
        background: Mass that an estimate spreads over all states, if any.
    """

    layout: Layout
    probability: Float[Array, "R K"]
    pair_reward: Float[Array, "S A"]
    cell_reward: Float[Array, "R K"] | None
    initial: Float[Array, " S"]
    discount: Float[Array, ""]
    pooled: Pooled | None = None
    background: Background | None = None

    @classmethod
    @promoting
    def from_dense(
        cls,
        transition: ArrayLike,
        reward: ArrayLike,
        discount: ArrayLike,
        initial: ArrayLike = 0,
        terminal: ArrayLike = None,
        *,
        available: ArrayLike = None,
        width: int | None = None,
    ) -> Self:
        """Build a model from a full transition table.

        Concrete transitions are compressed. Traced ones keep full width, so that a gradient
        reaches those that are now zero.

        Args:
            transition: [S, A, S] probabilities.
            reward: [S, A], or [S, A, S] if it depends on the successor.
            discount: From 0 to 1.
            initial: [S] start probabilities, or a state.
            terminal: [S] booleans. Entering such a state terminates, and its rows are ignored.
            available: [S, A] booleans. The rows of the other pairs are ignored.
            width: Cells per pair. Models with equal sizes and width stack for `vmap`.

        >>> mdp = jo.MDP.from_dense([[[0.5, 0.5]], [[0, 1]]], [[1], [0]], discount=0.9)
        >>> mdp.num_states, mdp.num_actions
        (2, 1)
        """
        return cls(
            *construct.dense(transition, reward, discount, initial, terminal, available, width)
        )

    @classmethod
    @promoting
    def from_edges(
        cls,
        state: ArrayLike,
        action: ArrayLike,
        next_state: ArrayLike,
        probability: ArrayLike,
        reward: ArrayLike,
        discount: ArrayLike,
        initial: ArrayLike = 0,
        terminated: ArrayLike = None,
        *,
        num_states: int | None = None,
        num_actions: int | None = None,
        width: int | None = None,
    ) -> Self:
        """Build a model from one entry per outcome.

        A successor may repeat; entries merge only if reward and termination agree too. A pair
        with no entry is an unavailable action, and a state with no action may only be entered
        by a terminating transition. Traced indices need `num_states` and `num_actions`. Models
        with equal sizes and `width`, the number of cells per pair, stack for `vmap`.

        >>> coin = jo.MDP.from_edges(
        ...     [0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 2], discount=1, terminated=[False, True]
        ... )
        >>> coin.reward
        array([[1.]])
        """
        edges = construct.Edges(state, action, next_state, probability, reward, terminated)
        return cls(*construct.sparse(edges, discount, initial, num_states, num_actions, width))

    @property
    def num_states(self) -> int:
        return self.layout.num_states

    @property
    def num_actions(self) -> int:
        return self.layout.num_actions

    @property
    def available(self) -> Bool[Array, "*batch S A"]:
        """The actions of each state."""
        return self.layout.available

    @property
    def terminal(self) -> Bool[Array, "*batch S"]:
        """The states that have no action. Their value is 0."""
        return ~self.available.any(axis=-1)

    @property
    def reward(self) -> Float[Array, "S A"]:
        """The mean reward of each pair."""
        if self.cell_reward is None:
            return self.pair_reward
        return self.pair_reward + self.layout.per_pair(self.probability * self.cell_reward)

    def to_dense(self) -> Float[Array, "*batch S A S"]:
        """Return the transition table, terminating transitions included."""
        if self.probability.ndim > 2:
            return jax.vmap(MDP.to_dense)(self)
        mdp = self.unshared()
        return mdp.layout.to_dense(mdp.probability)

    @promoting
    def replace(
        self, *, discount: ArrayLike = None, reward: ArrayLike = None, initial: ArrayLike = None
    ) -> "MDP":
        """Return the model with another discount, reward or start, each as `from_dense` takes it.

        They are checked, and may be traced. A new reward replaces the old one whole.

        >>> print(jo.value(jo.envs.figure_one(0.5).replace(reward=[[3], [0]]), [0, 0]))
        6.0
        """
        check_model(self)
        mdp = fetched(self)
        dtype, valid = mdp.probability.dtype, mdp.discount >= 0
        if reward is not None:
            pairs = self.available.shape
            reward = checks.numeric("reward", reward, pairs, (*pairs, self.num_states))
            mdp = mdp.unshared() if reward.ndim == 3 else mdp
            paid, extra, finite = construct.rewards(mdp.layout, reward, dtype)
            mdp, valid = (
                dataclasses.replace(mdp, pair_reward=paid, cell_reward=extra),
                valid & finite,
            )
        if initial is not None:
            start, proper = checks.start_law(initial, self.num_states, dtype)
            mdp, valid = dataclasses.replace(mdp, initial=start), valid & proper
        discount = checks.discount_factor(mdp.discount if discount is None else discount, valid)
        return dataclasses.replace(mdp, discount=discount)

    def astype(self, dtype: type[np.floating]) -> "MDP":
        """Return a concrete model in another float width, its rows rescaled to sum to 1 in it."""
        mdp = jax.tree.map(
            np.asarray, dataclasses.replace(self, discount=np.asarray(self.discount, float))
        )
        mdp = jax.tree.map(lambda x: np.asarray(x, dtype if x.dtype.kind == "f" else None), mdp)
        if self.probability.dtype == mdp.probability.dtype:
            return mdp
        mdp = mdp.unshared()
        total = mdp.layout.per_cell(mdp.layout.per_pair(mdp.probability))
        initial = mdp.initial / mdp.initial.sum()
        return dataclasses.replace(mdp, probability=divide(mdp.probability, total), initial=initial)

    @promoting
    def unshared(self) -> "MDP":
        """Return the same model with its pooled and background mass written out into cells."""
        if self.pooled is None and self.background is None:
            return self
        xp, layout = namespace(self), self.layout
        extra = 0 * self.probability if self.cell_reward is None else self.cell_reward
        own = (layout.cell_pair, layout.next_state, layout.terminated, self.probability, extra)
        parts = [
            [part.ravel() for part in xp.broadcast_arrays(*outcomes)]
            for outcomes in [own, *_pooled_outcomes(self), *_background_outcomes(self)]
        ]
        columns = [xp.concatenate(column) for column in zip(*parts, strict=True)]
        kept = possible(columns[3] > 0)
        pair, next_state, terminated, probability, extra = (column[kept] for column in columns)
        packing = pack(pair, next_state, terminated, self.available)
        cells = packing.place(probability), self.pair_reward, packing.place(extra)
        return MDP(packing.layout, *cells, self.initial, self.discount)


def check_model(mdp: object) -> None:
    """Raise unless this is one model. Its fields may have been replaced since it was built."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP as the model, got {type(mdp).__name__}")
    if mdp.available.ndim > 2:
        raise ValueError(
            f"this is a stack of models, of shape {mdp.available.shape[:-2]}; take them one by "
            "one, or call a kernel such as jo.value under jax.vmap"
        )
    cells, pairs = mdp.layout.next_state.shape, mdp.available.shape
    shapes = {"probability": cells, "pair_reward": pairs, "initial": pairs[:1], "discount": ()}
    for name, shape in (
        shapes | ({} if mdp.cell_reward is None else {"cell_reward": cells})
    ).items():
        if (found := np.shape(getattr(mdp, name))) != shape:
            raise ValueError(f"the model's {name} has shape {found}; expected {shape}")
    if concrete(mdp.discount) and abs(float(mdp.discount) - 0.5) > 0.5:  # NaN passes, as a flag.
        checks.discount_factor(mdp.discount, np.True_)


def check_like(name: str, mdp: object, shape: tuple[int, ...]) -> None:
    """Raise unless this is a model whose numbers of states and actions are `shape`."""
    if not isinstance(mdp, MDP) or mdp.available.shape != shape:
        raise ValueError(f"{name} must be an MDP with {shape[0]} states and {shape[1]} actions")


def with_discount(mdp: MDP, discount: Float[Array, ""]) -> MDP:
    """Replace a model's discount, and convert to its dtype. An invalid model stays invalid."""
    mdp = jax.tree.map(lambda x: x.astype(discount.dtype) if x.dtype.kind == "f" else x, mdp)
    return dataclasses.replace(mdp, discount=jnp.where(mdp.discount >= 0, discount, jnp.nan))


def _pooled_outcomes(mdp: MDP) -> list[tuple[Array, ...]]:
    if mdp.pooled is None:
        return []
    layout, pooled = mdp.layout, mdp.pooled
    cells = possible(pooled.probability > 0)
    pair, next_state, terminated, share = (
        lookup(x.ravel(), cells)[:, None]
        for x in (layout.cell_pair, layout.next_state, layout.terminated, pooled.probability)
    )
    pairs = pair - pair % mdp.num_actions + np.arange(mdp.num_actions)[None]
    ending, going_on = (lookup(x.ravel(), pairs) for x in (pooled.ending, pooled.going_on))
    probability = share * namespace(mdp).where(terminated, ending, going_on)
    return [(pairs, next_state, terminated, probability, 0 * probability)]


def _background_outcomes(mdp: MDP) -> list[tuple[Array, ...]]:
    if mdp.background is None:
        return []
    outcomes = []
    for index, law in enumerate(mdp.background.probability):
        weight = mdp.background.weight[..., index].ravel()
        pairs, states = possible(weight > 0)[:, None], possible(law > 0)[None]
        if pairs.size * states.size > MAX_CELLS:
            raise ValueError(
                f"{pairs.size:,} pairs each spread mass over {states.size:,} states; writing that "
                f"out exceeds the limit of {MAX_CELLS:,} cells"
            )
        probability = lookup(weight, pairs) * lookup(law, states)
        terminated = mdp.background.terminated[index]
        outcomes.append((pairs, states, terminated, probability, 0 * probability))
    return outcomes
