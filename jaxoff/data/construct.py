"""Checks a user's tables and lays them out as the fields of an `MDP`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.layout import MAX_CELLS, Layout, pack
from jaxoff.runtime import (
    Array,
    ArrayLike,
    cast,
    concrete,
    divide,
    lookup,
    namespace,
    run_starts,
    scatter,
    sort_order,
)


class Edges(NamedTuple):
    """A model as columns with one entry for each outcome, as `MDP.from_edges` takes it."""

    state: ArrayLike
    action: ArrayLike
    next_state: ArrayLike
    probability: ArrayLike
    reward: ArrayLike
    terminated: ArrayLike


class Fields(NamedTuple):
    """The leading fields of an `MDP`."""

    layout: Layout
    probability: Float[Array, "R K"]
    pair_reward: Float[Array, "S A"]
    cell_reward: Float[Array, "R K"] | None
    initial: Float[Array, " S"]
    discount: Float[Array, ""]


def dense(
    transition: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    initial: ArrayLike,
    terminal: ArrayLike,
    available: ArrayLike,
    width: int | None,
) -> Fields:
    """Check the arguments of `MDP.from_dense`, and build the model's fields."""
    transition = checks.numeric("transition", transition)
    shape = transition.shape
    if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
        raise ValueError(f"transition has shape {shape}; expected (states, actions, states)")
    reward = checks.numeric("reward", reward, shape[:2], shape)
    dtype = checks.float_dtype(transition, reward)
    used = np.ones(shape[:2], bool)
    if available is not None:
        used = used & checks.mask("available", available, shape[:2])
    ends = checks.mask("terminal", np.zeros(shape[0]) if terminal is None else terminal, shape[:1])
    valid = checks.require(
        ends | used.any(axis=1), "state {0} has no available action, and is not marked terminal"
    )
    used = used & ~ends[:, None]
    hint = "; mark a row that is meant to be empty with terminal= or available="
    transition, rows_valid = checks.distributions("transition", transition, dtype, used, hint)
    paid = used if reward.ndim == 2 else used[..., None]
    reward = cast(namespace(paid, reward).where(paid, reward, 0), dtype)
    start, start_valid = checks.start_law(initial, shape[0], dtype)
    valid = valid & rows_valid & start_valid & checks.finite("reward", reward)

    outcome_reward = reward if reward.ndim == 3 else None
    layout, probability, extra, fits = _dense_cells(transition, outcome_reward, ends, used, width)
    pair_reward = reward if reward.ndim == 2 else np.zeros(shape[:2], dtype)
    discount = checks.discount_factor(discount, valid & fits)
    return Fields(layout, probability, pair_reward, extra, start, discount)


def rewards(
    layout: Layout, reward: Array, dtype: np.dtype
) -> tuple[Float[Array, "S A"], Float[Array, "R K"] | None, Bool[Array, ""]]:
    """Check [S, A] or [S, A, S] rewards, and return those of a layout's pairs and cells."""
    paid = layout.available if reward.ndim == 2 else layout.available[..., None]
    xp = namespace(layout, reward)
    reward = cast(xp.where(paid, reward, 0), dtype)
    valid = checks.finite("reward", reward)
    if reward.ndim == 2:
        return reward, None, valid
    extra = xp.asarray(reward).reshape(paid.size, -1)[layout.cell_pair, layout.next_state]
    return np.zeros(layout.available.shape, dtype), extra, valid


def _dense_cells(
    transition: Float[Array, "S A S"],
    reward: Float[Array, "S A S"] | None,
    terminal: Bool[Array, " S"],
    available: Bool[Array, "S A"],
    width: int | None,
) -> tuple[Layout, Array, Array, Bool[Array, ""]]:
    size = len(transition)
    if not concrete(transition) and width is None:
        xp = namespace(transition)
        successors = xp.broadcast_to(xp.arange(size, dtype=np.int32), (available.size, size))
        layout = Layout(successors, lookup(terminal, successors), np.zeros(0, np.int32), available)
        extra = None if reward is None else reward.reshape(-1, size)
        return layout, transition.reshape(-1, size), extra, np.True_
    kept = np.flatnonzero(transition) if concrete(transition) else np.arange(transition.size)
    pair, next_state = np.divmod(kept, size)
    probability = lookup(transition.ravel(), kept)
    pair = namespace(probability).where(probability > 0, pair, available.size)
    extra = None if reward is None else lookup(reward.ravel(), kept)
    outcomes = pair, next_state, lookup(terminal, next_state)
    return _cells(outcomes, probability, extra, available, width)


def sparse(
    edges: Edges,
    discount: ArrayLike,
    initial: ArrayLike,
    num_states: int | None,
    num_actions: int | None,
    width: int | None,
) -> Fields:
    """Check the arguments of `MDP.from_edges`, and build the model's fields."""
    edges, given = _arrays(edges)
    state, action, next_state, probability, reward, terminated = edges
    if num_states is None and np.ndim(initial) == 1:
        num_states = len(initial)
    num_states = _size("num_states", num_states, state, next_state)
    num_actions = _size("num_actions", num_actions, action)
    if num_states * num_actions > MAX_CELLS:
        raise ValueError(
            f"{num_states:,} states and {num_actions:,} actions make more than {MAX_CELLS:,} "
            "pairs; number the states and actions from 0 without gaps"
        )
    valid = checks.in_range("state", state, num_states)
    valid &= checks.in_range("action", action, num_actions)
    valid &= checks.in_range("next_state", next_state, num_states)
    valid &= checks.non_negative("probability", probability) & checks.finite("reward", reward)
    pair = _index(state, num_states) * num_actions + _index(action, num_actions)
    next_state = _index(next_state, num_states)

    shape = (num_states, num_actions)
    available = scatter(np.zeros(num_states * num_actions, bool), pair, True, "set").reshape(shape)
    probability, sums_valid = _normalised(pair, probability, available, given)
    leads_on = terminated | (probability == 0) | lookup(available.any(axis=1), next_state)
    valid &= sums_valid & checks.require(
        leads_on,
        "entry {0} enters state {value}, which has no action, without terminating; give that "
        "state an action, or set terminated for the entry",
        next_state,
    )
    outcomes = pair, next_state, terminated
    if concrete(outcomes, probability, reward):
        outcomes, probability, reward = _merged(outcomes, probability, reward, available)
    layout, cells, extra, fits = _cells(outcomes, probability, reward, available, width)
    start, start_valid = checks.start_law(initial, num_states, cells.dtype)
    discount = checks.discount_factor(discount, valid & fits & start_valid)
    return Fields(layout, cells, np.zeros(shape, cells.dtype), extra, start, discount)


def _arrays(edges: Edges) -> tuple[Edges, np.dtype]:
    """Convert each column to an array, and also return the probabilities' original dtype."""
    state = checks.integers("state", edges.state)
    if state.ndim != 1 or not state.size:
        raise ValueError(f"state has shape {state.shape}; expected one entry per outcome")
    action = checks.integers("action", edges.action, state.shape)
    next_state = checks.integers("next_state", edges.next_state, state.shape)
    probability = checks.numeric("probability", edges.probability, state.shape)
    reward = checks.numeric("reward", edges.reward, state.shape)
    ends = np.zeros(state.shape, bool) if edges.terminated is None else edges.terminated
    dtype = checks.float_dtype(probability, reward)
    numbers = cast(probability, dtype), cast(reward, dtype)
    columns = state, action, next_state, *numbers, checks.mask("terminated", ends, state.shape)
    return Edges(*columns), checks.float_dtype(probability)


def _size(name: str, given: int | None, *indices: Array) -> int:
    if given is not None:
        return checks.whole_number(name, given, 1)
    if not concrete(indices):
        raise TypeError(f"traced indices do not tell their range; pass {name}")
    return max(0, *(int(index.max()) for index in indices)) + 1


def _index(x: Array, size: int) -> Array:
    """Convert checked indices to int32. Traced ones are clipped, since they may have failed."""
    return cast(x if concrete(x) else x.clip(0, size - 1), np.int32)


def _normalised(
    pair: Array, probability: Array, available: Array, given: np.dtype
) -> tuple[Array, Bool[Array, ""]]:
    """Check each pair's sum and, as `checks.distributions` does, take out its rounding error."""
    total = scatter(np.zeros(available.size), pair, probability).reshape(available.shape)
    ok = checks.near_one(total, min(given, total.dtype)) | ~available
    message = "the probabilities of state {0}, action {1} sum to {value}, not 1"
    valid = checks.require(ok, message, total)
    if concrete(total) and (abs(total - 1)[available] > 16 * np.finfo(probability.dtype).eps).any():
        probability = divide(probability, total.ravel()[pair]).astype(probability.dtype)
    return probability, valid


def _merged(
    outcomes: tuple[Array, Array, Array], probability: Array, reward: Array, available: Array
) -> tuple[tuple[Array, Array, Array], Array, Array]:
    """Drop impossible entries, and add up those that agree in everything but probability."""
    order = sort_order(outcomes, [available.size, len(available), 2])
    order = order[(probability > 0)[order]]
    starts = run_starts(*(key[order] for key in outcomes))
    # Only outcomes that repeat, which are usually few, have to be ordered by reward and added up.
    repeats = np.flatnonzero(~starts | ~np.roll(starts, -1))
    entries = order[repeats]
    order[repeats] = entries = entries[np.lexsort((reward[entries], starts[repeats].cumsum()))]
    starts[repeats] |= run_starts(reward[entries])
    order, heads = order[starts], np.flatnonzero(starts[repeats])
    merged, dropped = probability[order], heads - np.arange(len(heads))
    merged[repeats[heads] - dropped] = np.add.reduceat(probability[entries], heads)
    pair, next_state, terminated = (key[order] for key in outcomes)
    return (pair, next_state, terminated), merged, reward[order]


def _cells(
    outcomes: tuple[Array, Array, Array],
    probability: Array,
    reward: Array | None,
    available: Array,
    width: int | None,
) -> tuple[Layout, Array, Array, Bool[Array, ""]]:
    fits = np.True_
    if width is not None:
        width = checks.whole_number("width", width, 1)
        sizes = scatter(np.zeros(available.size + 1, np.int32), outcomes[0], 1)
        sizes = sizes[:-1].reshape(available.shape)
        message = f"state {{0}}, action {{1}} has {{value}} outcomes, more than width={width}"
        fits = checks.require(sizes <= width, message, sizes)
    packing = pack(*outcomes, available, width=width)
    extra = None if reward is None else packing.place(reward)
    return packing.layout, packing.place(probability), extra, fits
