"""Hides part of the state: data as it looks to one who sees only each state's label."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxoff.data import checks
from jaxoff.data.counts import Counts, check_counts
from jaxoff.data.episodes import Episodes, check_episodes
from jaxoff.data.layout import lay_out
from jaxoff.runtime import (
    Array,
    ArrayLike,
    concrete,
    divide,
    lookup,
    namespace,
    promoting,
    pytree,
    scatter,
)
from jaxoff.sampling.graph import Request
from jaxoff.solvers.evaluation import occupancy


@pytree
class View:
    """What can be seen of S states, as O labels.

    Attributes:
        labels: The label of each state.
        available: The actions of each label.
        valid: False if a traced model does not suit the labels.
    """

    labels: Int[Array, " S"]
    available: Bool[Array, "O A"]
    valid: Bool[Array, ""]

    def summed(self, x: Shaped[Array, "S ..."]) -> Shaped[Array, "O ..."]:
        """Add up the entries of each label's states."""
        return scatter(np.zeros((len(self.available), *x.shape[1:]), x.dtype), self.labels, x)


@promoting
def observe(data: Counts | Episodes, observation: ArrayLike) -> Counts | Episodes:
    """Replace each state of `Counts` or `Episodes` by its label.

    States that share a label must have the same actions, or be terminal. Episodes keep their
    `behavior_probability`, which is that of the true state.

    Args:
        data: The counts or the episodes.
        observation: [S] integers from 0. They set a shape, so they cannot be traced.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.chain(4), np.full((4, 2), 0.5), 10)
    >>> jo.sampling.observe(counts, [0, 0, 1, 1]).starts.tolist()
    [10, 0]
    """
    if isinstance(data, Episodes):
        check_episodes(data)
        first = data.initial_state
        starts = scatter(np.zeros(data.num_states, bool), first.clip(0), first >= 0, "max")
        return seen_episodes(read_view(observation, data.available, starts), data)
    check_counts(data)
    return seen_counts(read_view(observation, data.layout.available, data.starts > 0), data)


def read_labels(observation: ArrayLike) -> Int[np.ndarray, " S"]:
    """Check that these are concrete labels."""
    if not concrete(observation):
        raise TypeError("observation sets a shape, so it cannot be traced")
    labels = np.asarray(checks.integers("observation", observation))
    if labels.ndim != 1:
        raise ValueError(f"observation has shape {labels.shape}; expected a label for each state")
    checks.in_range("observation", labels, len(labels))
    return labels.astype(np.int32)


def read_view(
    observation: ArrayLike, available: Bool[Array, "S A"], starts: Bool[Array, " S"]
) -> View:
    """Check labels against the states' actions, and the states in which an episode can start."""
    labels = read_labels(checks.numeric("observation", observation, available.shape[:1]))
    seen = scatter(np.zeros((labels.max() + 1, available.shape[1]), bool), labels, available, "max")
    same = (lookup(seen, labels) == available).all(axis=1)
    message = "state {0} lacks an action of another state with its label, which would give it away"
    valid = checks.require(same | ~(available.any(axis=1) | starts), message)
    return View(labels, seen, valid)


def seen_counts(view: View, counts: Counts) -> Counts:
    """Merge the counts of states that share a label."""
    old, actions = counts.layout, counts.num_actions
    pair = (view.labels[:, None] * actions + np.arange(actions, dtype=np.int32)[None]).ravel()
    ends = old.terminated | ~lookup(old.available.any(axis=1), old.next_state)
    outcomes = lookup(pair, old.cell_pair.ravel()), lookup(view.labels, old.next_state.ravel())
    layout, cell, _ = lay_out(*outcomes, ends.ravel(), view.available, None)
    cells = counts.cells.gathered(cell.reshape(ends.shape), layout.next_state.shape)
    stopped, censored = (
        x.gathered(pair.reshape(-1, actions), view.available.shape)
        for x in (counts.stopped, counts.censored)
    )
    starts = view.summed(counts.starts)
    return Counts(layout, cells, stopped, censored, starts, counts.valid & view.valid)


def seen_episodes(view: View, episodes: Episodes) -> Episodes:
    """Relabel the states of episodes. An unknown state stays -1."""
    xp = namespace(view, episodes)
    states = {name: getattr(episodes, name) for name in ("state", "next_state", "initial_state")}
    seen = {k: xp.where(x < 0, x, lookup(view.labels, x.clip(0))) for k, x in states.items()}
    valid = episodes.valid & view.valid
    return dataclasses.replace(episodes, **seen, available=view.available, valid=valid)


def seen_behavior(view: View, request: Request) -> Float[Array, "O A"]:
    """Return how often the behavior takes each action at each label, in a very long log."""
    behavior = request.behavior
    plain = view.summed(behavior)
    plain = divide(plain, plain.sum(axis=1, keepdims=True))
    if concrete(view, behavior):
        same = np.isclose(plain[view.labels], behavior, rtol=1e-14, atol=0).all(axis=1)
        if (same | ~behavior.any(axis=1)).all():
            return plain
    uses = view.summed(occupancy(request.logged, behavior, horizon=request.step_limit))
    total = uses.sum(axis=1, keepdims=True)
    return namespace(total, plain).where(total == 0, plain, divide(uses, total))


def read_seen_policy(
    view: View, policy: ArrayLike, available: Bool[Array, "S A"], dtype: np.dtype, name: str
) -> tuple[Float[Array, "O A"], Bool[Array, ""]]:
    """Check a policy that sees only labels. It may instead repeat a label's row for each state."""
    policy = checks.numeric(name, policy)
    if policy.shape[:1] != available.shape[:1] or len(available) == len(view.available):
        return checks.read_probabilities(policy, view.available, dtype, name)
    policy, valid = checks.read_probabilities(policy, available, dtype, name)
    total = view.summed(policy)
    seen = divide(total, total.sum(axis=1, keepdims=True))
    same = abs(lookup(seen, view.labels) * available - policy) < np.finfo(dtype).eps ** 0.5
    message = (
        f"the {name} sees only labels, but acts otherwise in state {{0}} than in others like it"
    )
    return seen, valid & checks.require(same, message)
