"""A log whose states have features, and the blocks in which it goes through a basis."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int

from jaxoff.data.episodes import Episodes
from jaxoff.features.basis import Basis
from jaxoff.features.system import Pairs
from jaxoff.runtime import divide, in_parallel, num_cores

T = TypeVar("T")
BLOCK = 4096
_LIMITING = threading.Lock()  # Each limit must be undone before another notes what to restore.
Inputs = Callable[[Int[np.ndarray, " B"]], Float[np.ndarray, "B F"]]


class Block(NamedTuple):
    """Some steps on a basis.

    Attributes:
        steps: Their places in the log.
        taken: Their pairs.
        following: What each policy does next, which is nothing after a termination.
    """

    steps: Int[np.ndarray, " B"]
    taken: Pairs
    following: list[Pairs]


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """Episodes in which every step has a state of its own, and M policies.

    Attributes:
        episodes: The steps. A state is a row of the arrays below.
        inputs: Takes states to their standardised features, in float32.
        policies: Each policy's probabilities. What a row leaves of 1 goes to the logged action.
        discount: The discount.
        horizon: The number of steps that count, if limited.
    """

    episodes: Episodes
    inputs: Inputs
    policies: Sequence[Float[np.ndarray, "S A"]]
    discount: float
    horizon: int | None

    @functools.cached_property
    def step(self) -> Int[np.ndarray, " T"]:
        """Each step's place in its episode."""
        return self.episodes.step

    @functools.cached_property
    def counted(self) -> Float[np.ndarray, " T"]:
        """The weight of each step in the fit.

        A step whose successor is unknown has none. That would favour the steps that terminate, so
        these lose the same share as the others do at their place in the episode.
        """
        x = self.episodes
        if self.discount == 0 or self.horizon == 1:
            return np.ones(x.capacity)
        lost = divide(np.bincount(self.step, x.censored), np.bincount(self.step, ~x.terminated))
        return np.where(x.terminated, 1 - lost[self.step], ~x.censored)

    @functools.cached_property
    def used(self) -> Int[np.ndarray, " U"]:
        """The steps that have any weight."""
        return np.flatnonzero(self.counted)

    @functools.cached_property
    def starts(self) -> Int[np.ndarray, " N"]:
        """The first states of the episodes that show theirs."""
        return self.episodes.initial_state[self.episodes.initial_state >= 0]

    @functools.cached_property
    def logged(self) -> Int[np.ndarray, " S"]:
        """The action that was taken in each state, or -1 where an episode was left."""
        actions = np.full(self.episodes.num_states, -1, np.int32)
        actions[self.episodes.state] = self.episodes.action
        return actions

    def laws(self, states: Int[np.ndarray, " B"], basis: Basis) -> list[Float[np.ndarray, "B A"]]:
        """Return each policy's probabilities. Where no action was logged, the network guesses."""
        logged = self.logged[states]
        habit = np.eye(self.episodes.num_actions)[logged]
        if (left := logged < 0).any():
            trained = basis.network is not None
            habit[left] = (
                np.exp(basis.behavior(self.inputs(states[left]))) if trained else 1 / habit.shape[1]
            )
        rest = ((y := x[states], 1 - y.sum(axis=1, keepdims=True)) for x in self.policies)
        return [x + habit * y * (y > 1e-12) for x, y in rest]

    def chosen(self, states: Int[np.ndarray, " B"], basis: Basis) -> list[Pairs]:
        """Return each policy's pairs in some states."""
        functions = basis(self.inputs(states))
        return [Pairs(functions, x) for x in self.laws(states, basis)]

    def block(self, basis: Basis, steps: Int[np.ndarray, " B"]) -> Block:
        """Put steps on a basis. A state that ends one and begins another is computed once."""
        x = self.episodes
        state, goes_on = x.state[steps], ~x.terminated[steps] & (x.next_state[steps] >= 0)
        both = np.stack([state, np.where(goes_on, x.next_state[steps], state)])
        states, place = np.unique(both, return_inverse=True)
        pairs = self.chosen(states, basis)
        functions = pairs[0].basis
        here, there = place.reshape(2, -1)
        after = functions[there]
        following = [Pairs(after, y.actions[there] * goes_on[:, None]) for y in pairs]
        return Block(
            steps, Pairs(functions[here], np.eye(x.num_actions)[x.action[steps]]), following
        )

    def shuffled(self, size: int, seed: int) -> Int[np.ndarray, " B"]:
        """Draw at most this many of the used steps, in random order."""
        random = np.random.default_rng(seed)
        return random.choice(self.used, min(size, len(self.used)), replace=False)


def in_blocks(function: Callable[[np.ndarray], T], index: Int[np.ndarray, " U"]) -> Iterator[T]:
    """Apply a function to blocks of indices on every core, with few results alive at a time."""
    blocks = np.array_split(index, max(-(-len(index) // BLOCK), 1))
    for first in range(0, len(blocks), 4 * num_cores()):
        # The blocks fill the cores already, and BLAS's own threads would only get in their way.
        with _LIMITING, _libraries().limit(limits=1, user_api="blas"):
            results = in_parallel(function, blocks[first : first + 4 * num_cores()])
        yield from results


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
