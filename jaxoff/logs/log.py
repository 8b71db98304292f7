"""A user's data as indexed episodes, with the labels that the indices stand for."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import select
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes, check_episodes, map_steps
from jaxoff.data.tally import count_cells
from jaxoff.logs.features import Features
from jaxoff.logs.labelled import Slots, action_label
from jaxoff.logs.labels import ABSENT, Label, Named, match, renumbered, unite
from jaxoff.logs.parts import parse

MAX_PAIRS = 50_000_000
_SMALL = 2**20


class Origin(NamedTuple):
    """Where a log's steps came from.

    Attributes:
        size: The number of rows in the source.
        rows: Each step's row, unless they are the same.
        open: Opens the source again, if it is a table.
        measured: Each step's number behind each binned part of the state.
        rewinds: Whether its time column ever runs backwards from one step to the next.
    """

    size: int
    rows: Int[np.ndarray, " T"] | None = None
    open: Callable[[], Any] | None = None
    measured: Mapping[str, Float[np.ndarray, " T"]] = {}
    rewinds: bool = False


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Episodes that were read and checked.

    A table cannot tell which actions a state lacks, so in a log read from one all are available.

    Attributes:
        episodes: The steps, in NumPy arrays without padding. Rewards are float64.
        states: The label of each state, in sorted order. Several columns give tuples.
        actions: The label of each action, likewise.
        unused: How many rows could not be used, by reason.
        columns: The names that the source gave its state and action columns. A part of the state
            that was built has its description.
        origin: Where the steps came from.
        slots: Only within workflows, on a log with many actions: each state numbers its own
            actions, and this is the index in `actions` of each number, or -1 for all the others.
        whole: With `slots`, the log as it was without them.
        features: The measurements and categories that describe each step beside its state, if any.
    """

    episodes: Episodes
    states: tuple[Label, ...]
    actions: tuple[Label, ...]
    unused: Mapping[str, int] = dataclasses.field(default_factory=dict)
    columns: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None
    slots: Slots = None
    whole: "Log | None" = None
    features: Features | None = None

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
        if self.features is not None:
            raise ValueError(
                "this log has features, which only evaluate, compare and improve take. For a "
                "table of states, bin them first, with jo.logs.binned"
            )
        check_pairs(*self.episodes.available.shape)
        return count_cells(self.episodes)

    def name_pair(self, state: int, action: int) -> str:
        """Describe a pair for an error message."""
        label = action_label(self.actions, self.slots, state, action)
        return f"state {self.states[state]!r} with action {label!r}"

    @functools.cached_property
    def live(self) -> Bool[np.ndarray, " S"]:
        """Marks the states that need an action: all but those in which episodes only ever end."""
        x, seen = self.episodes, np.zeros((2, len(self.states) + 1), bool)
        seen[0, x.state] = True
        seen[x.terminated.view(np.int8), x.next_state] = True
        return (seen[0] | ~seen[1])[:-1]

    def names(self, role: str) -> list[str]:
        """Return what results and rules call the parts of a "state" or of an "action"."""
        return [parse(x).name if role == "state" else x for x in self.columns.get(role, ())]

    def described(self, columns: Mapping[str, Sequence[str]], origin: Origin | None) -> "Log":
        """Return the log with these columns, whose names its labels of several parts then show."""
        if self.features is not None and self.states == (ABSENT,):
            columns = {**columns, "state": []}
        log = dataclasses.replace(self, columns=columns, origin=origin)

        def named(labels: tuple[Label, ...], names: list[str]) -> tuple[Label, ...]:
            if len(names) < 2:
                return labels
            return tuple(Named(x, names) if isinstance(x, tuple) else x for x in labels)

        states, actions = (
            named(log.states, log.names("state")),
            named(log.actions, log.names("action")),
        )
        return dataclasses.replace(log, states=states, actions=actions)

    def selected(self, chosen: Int[np.ndarray, " M"]) -> "Log":
        """Return a log of these episodes, with all the labels."""
        whole = self.whole and self.whole.selected(chosen)
        (episodes, steps), origin = select(self.episodes, chosen), self.origin
        if origin is not None:
            rows = np.asarray(steps) if origin.rows is None else origin.rows[steps]
            measured = {name: x[steps] for name, x in origin.measured.items()}
            origin = origin._replace(rows=rows, measured=measured)
        features = self.features and self.features.selected(np.asarray(steps), chosen)
        return dataclasses.replace(
            self, episodes=episodes, origin=origin, whole=whole, features=features
        )

    def find_states(self, labels: Iterable[Label]) -> Int[np.ndarray, " L"]:
        """Return the index of each of these states, or -1 if the log does not have it."""
        return match(self.states, list(labels))

    def find_actions(self, labels: Iterable[Label]) -> Int[np.ndarray, " L"]:
        """Return the index of each of these actions, or -1 if the log does not have it."""
        return match(self.actions, list(labels))

    def name_step(self, step: int) -> str:
        """Describe a step for an error message."""
        return f"a step in {self.name_pair(self.episodes.state[step], self.episodes.action[step])}"

    def extended(self, states: Iterable[Label] = (), actions: Iterable[Label] = ()) -> "Log":
        """Return the log with these labels too. Labels stay sorted, so indices may change."""
        all_states, state, _ = unite(self.states, list(states))
        all_actions, action, _ = unite(self.actions, list(actions))
        if (len(all_states), len(all_actions)) == (len(self.states), len(self.actions)):
            return self
        old = self.episodes
        available = all_available(len(all_states), len(all_actions))
        if any(old.available.strides) and not old.available.all():
            available = available.copy()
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
        log = dataclasses.replace(self, episodes=episodes, states=all_states, actions=all_actions)
        return log.described(self.columns, self.origin)

    def __repr__(self) -> str:
        unused = "".join(f"; not used: {rows:,} {why}" for why, rows in self.unused.items())
        seen = f"{len(self.states):,} states, " * (self.features is None or len(self.states) > 1)
        seen += f"{len(self.features.columns):,} features, " if self.features else ""
        return (
            f"Log({self.episodes.num_episodes:,} episodes, {self.episodes.capacity:,} steps, "
            f"{seen}{len(self.actions):,} actions{unused})"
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


def all_available(num_states: int, num_actions: int) -> Bool[np.ndarray, "S A"]:
    """Return the mask of a log's pairs. A large one takes no memory."""
    mask = np.broadcast_to(True, (num_states, num_actions))
    return mask if mask.size > _SMALL else mask.copy()


def check_pairs(num_states: int, num_actions: int) -> None:
    """Refuse an array over more pairs than memory is likely to hold."""
    if num_states * num_actions > MAX_PAIRS:
        raise ValueError(
            f"{num_states:,} states and {num_actions:,} actions make more than {MAX_PAIRS:,} "
            "pairs; if they are measurements, bin them first"
        )
