"""A user's data as indexed episodes, with the labels that the indices stand for."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Int

from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes, check_episodes, map_steps
from jaxoff.data.tally import count_cells
from jaxoff.logs.labels import Label, match, renumbered, unite

MAX_PAIRS = 50_000_000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Episodes that were read and checked.

    A table cannot tell which actions a state lacks, so in a log read from one all are available.

    Attributes:
        episodes: The steps, in NumPy arrays without padding. Rewards are float64.
        states: The label of each state, in sorted order. Several columns give tuples.
        actions: The label of each action, likewise.
        unused: How many rows could not be used, by reason.
        columns: The names that the source gave its state and action columns.
    """

    episodes: Episodes
    states: tuple[Label, ...]
    actions: tuple[Label, ...]
    unused: Mapping[str, int] = dataclasses.field(default_factory=dict)
    columns: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @property
    def counts(self) -> Counts:
        """The tallied steps, computed on first use."""
        return self._counted[0]

    @property
    def cell(self) -> Int[np.ndarray, " T"]:
        """Each step's flat cell in `counts.layout`; R * K if the step shows no outcome."""
        return self._counted[1]

    @functools.cached_property
    def _counted(self) -> tuple[Counts, np.ndarray]:
        return count_cells(self.episodes)

    def find_states(self, labels: Iterable[Label]) -> Int[np.ndarray, " L"]:
        """Return the index of each of these states, or -1 if the log does not have it."""
        return match(self.states, list(labels))

    def find_actions(self, labels: Iterable[Label]) -> Int[np.ndarray, " L"]:
        """Return the index of each of these actions, or -1 if the log does not have it."""
        return match(self.actions, list(labels))

    def name_step(self, step: int) -> str:
        """Describe a step for an error message."""
        state, action = self.episodes.state[step], self.episodes.action[step]
        return f"a step in state {self.states[state]!r} with action {self.actions[action]!r}"

    def extended(self, states: Iterable[Label] = (), actions: Iterable[Label] = ()) -> "Log":
        """Return the log with these labels too. Labels stay sorted, so indices may change."""
        all_states, state, _ = unite(self.states, list(states))
        all_actions, action, _ = unite(self.actions, list(actions))
        if (len(all_states), len(all_actions)) == self.episodes.available.shape:
            return self
        old = self.episodes
        available = all_available(len(all_states), len(all_actions))
        available[state] = old.available.any(axis=1, keepdims=True)
        available[np.ix_(state, action)] = old.available
        episodes = dataclasses.replace(
            old,
            state=renumbered(old.state, state),
            action=renumbered(old.action, action),
            next_state=renumbered(old.next_state, state),
            initial_state=renumbered(old.initial_state, state),
            available=available,
        )
        return dataclasses.replace(self, episodes=episodes, states=all_states, actions=all_actions)

    def __repr__(self) -> str:
        unused = "".join(f"; not used: {rows:,} {why}" for why, rows in self.unused.items())
        return (
            f"Log({self.episodes.num_episodes:,} episodes, {self.episodes.capacity:,} steps, "
            f"{len(self.states):,} states, {len(self.actions):,} actions{unused})"
        )


def from_episodes(episodes: Episodes) -> Log:
    """Make a log of simulated episodes, with their indices as labels and their own actions."""
    check_episodes(episodes)
    episodes = jax.tree.map(np.asarray, episodes)
    if episodes.state.ndim != 1:
        raise ValueError("these episodes are a batch of datasets; a log holds one")

    def unpadded(x: np.ndarray) -> np.ndarray:
        x = x[: episodes.boundaries[-1]]
        return x.astype(np.float64, copy=False) if x.dtype.kind == "f" else x

    states, actions = (tuple(range(size)) for size in episodes.available.shape)
    return Log(map_steps(unpadded, episodes), states, actions)


def all_available(num_states: int, num_actions: int) -> np.ndarray:
    """Return the mask of a log's pairs, unless there are too many for a tabular model."""
    if num_states * num_actions > MAX_PAIRS:
        raise ValueError(
            f"{num_states:,} states and {num_actions:,} actions make more than {MAX_PAIRS:,} "
            "pairs; if they are measurements, bin them first"
        )
    return np.ones((num_states, num_actions), bool)
