"""Counts [T, B] rollouts of environments that reset themselves, also inside `jit` and `scan`."""

import dataclasses
import enum
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks, rollout_checks
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.data.tally import count_steps
from jaxoff.runtime import Array, ArrayLike, cast, concrete, namespace, promoting

Autoreset: TypeAlias = Literal["same_step", "next_step"] | enum.Enum


class Links(NamedTuple):
    """For each row: its next state (or -1), whether it starts an episode, and if it is a step."""

    next_state: Int[Array, " T *B"]
    first: Bool[Array, " T *B"]
    real: Bool[Array, " T *B"]


def link(
    state: Int[Array, " T *B"],
    ended: Bool[Array, " T *B"],
    last_state: Int[Array, "*B"] | None,
    final_state: Int[Array, " T *B"] | None,
    fresh: ArrayLike,
    autoreset: Autoreset,
) -> Links:
    """Work out what follows each row, never taking a successor from another episode."""
    xp = namespace(state, ended, last_state, final_state, fresh)
    fresh = checks.mask("fresh", fresh, state.shape[1:] if np.ndim(fresh) else ())
    fresh = xp.broadcast_to(fresh, state.shape[1:])

    def after(flags: Array, top: Array) -> Array:
        return xp.concatenate([top[None], flags[:-1]])

    bottom = xp.full(state.shape[1:], -1, np.int32) if last_state is None else last_state
    following = xp.concatenate([state[1:], bottom[None]])
    if _mode(autoreset) == "same_step":
        next_state = xp.where(ended, -1 if final_state is None else final_state, following)
        return Links(next_state, after(ended, fresh), xp.ones_like(ended))
    if final_state is not None:
        raise ValueError("with autoreset='next_step' the row after an end shows the final state")
    resetting = after(ended, xp.zeros_like(fresh))
    return Links(following, after(resetting, fresh), ~after(ended, ~fresh))


def _mode(autoreset: Autoreset) -> str:
    """Read a mode, which may be Gymnasium's `AutoresetMode`."""
    name = autoreset.name.lower() if isinstance(autoreset, enum.Enum) else autoreset
    checks.one_of("autoreset", name, "same_step", "next_step")
    return name


def check_rollout(
    state: Int[Array, " T *B"],
    action: Int[Array, " T *B"],
    reward: Float[Array, " T *B"],
    terminated: Bool[Array, " T *B"],
    ended: Bool[Array, " T *B"],
    links: Links,
    autoreset: Autoreset,
) -> Bool[Array, ""]:
    """Refuse transposed arrays and the wrong mode. Of traced ones, only reset rows are checked."""
    arrays = state, action, reward, terminated, ended
    if concrete(arrays, links):
        state, action, reward, terminated, ended = map(np.asarray, arrays)
        rollout_checks.check_axes(state, action, ended & ~terminated, ended)
        if _mode(autoreset) == "same_step":
            fresh = np.asarray(links.first)[0]
            rollout_checks.check_first_rows(state, reward, terminated, ended, fresh)
    if _mode(autoreset) == "same_step":
        return np.True_
    return rollout_checks.check_resets(links.real, reward, ended)


@promoting
def count_rollout(
    state: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    num_states: int,
    num_actions: int,
    autoreset: Autoreset,
    last_state: ArrayLike = None,
    final_state: ArrayLike = None,
    fresh: ArrayLike = False,
    capacity: int | None = None,
    check: bool = True,
) -> Counts:
    """Tally T steps of B environments. A step whose successor does not show is censored.

    With `last_state` and `fresh`, consecutive "same_step" rollouts merge into exactly the counts
    of the whole run.

    Args:
        state: [T, B] indices of the states in which the actions were taken.
        action: [T, B] indices.
        reward: [T, B].
        terminated: [T, B]; wins where `truncated` is set too.
        truncated: [T, B].
        num_states: S, which sets a shape.
        num_actions: A, likewise.
        autoreset: "same_step" if the row after an end is the next episode's first, as in gymnax.
            "next_step" if that row only resets, as in Gymnasium's vector environments; it is left
            out, and so is row 0, which might be one, unless `fresh`. Gymnasium's `AutoresetMode`
            serves too.
        last_state: [B] states after the last row, as the environments returned them.
        final_state: [T, B] states that ending steps led to; other rows are ignored.
        fresh: Whether row 0 starts an episode, for all environments or for each.
        capacity: As in `jo.count`.
        check: Refuse arrays that seem to be [B, T], or to have the other kind of `autoreset`.

    >>> state, end = np.array([[0], [1], [0]]), np.array([[False], [True], [False]])
    >>> counts = jo.logs.count_rollout(
    ...     state, 0 * state, 1.0 * end, end, end,
    ...     num_states=2, num_actions=1, autoreset="same_step",
    ... )
    >>> counts.outcomes.tolist(), counts.censored.count.tolist(), counts.starts.tolist()
    ([[1], [1]], [[1], [0]], [1, 0])
    """
    sizes = [checks.whole_number("num_states", num_states, 1)]
    sizes.append(checks.whole_number("num_actions", num_actions, 1))
    shape = rollout_shape("state", np.shape(state))
    terminated = checks.mask("terminated", terminated, shape)
    ended = terminated | checks.mask("truncated", truncated, shape)
    reward = checks.numeric("reward", reward, shape)
    reward = cast(reward, checks.float_dtype(reward))
    state, valid = _indices("state", state, shape, sizes[0], checks.finite("reward", reward))
    action, valid = _indices("action", action, shape, sizes[1], valid)
    if last_state is not None:
        last_state, valid = _indices("last_state", last_state, shape[1:], sizes[0], valid)
    if final_state is not None:
        final_state = checks.numeric("final_state", final_state, shape)
        final_state = namespace(ended, final_state).where(ended, final_state, 0)
        final_state, valid = _indices("final_state", final_state, shape, sizes[0], valid)

    links = link(state, ended, last_state, final_state, fresh, autoreset)
    if check:
        valid &= check_rollout(state, action, reward, terminated, ended, links, autoreset)
    steps = Episodes(  # Tallying needs no boundaries, so each step stands alone.
        state=state.ravel(),
        action=action.ravel(),
        reward=reward.ravel(),
        next_state=links.next_state.ravel(),
        terminated=terminated.ravel(),
        stopped=np.zeros(state.size, bool),
        boundaries=np.arange(state.size + 1),
        initial_state=namespace(links, state).where(links.first, state, -1).ravel(),
        available=np.ones(sizes, bool),
        overflow=np.False_,
        valid=np.True_,
    )
    counts, _ = count_steps(steps, links.real.ravel(), capacity)
    return dataclasses.replace(counts, valid=counts.valid & valid)


def rollout_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Check that a shape is [T, B], or [T] for one environment."""
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(f"{name} has shape {shape}; expected [T, B], or [T] for one environment")
    return shape


def _indices(
    name: str, x: ArrayLike, shape: tuple[int, ...], size: int, valid: Bool[Array, ""]
) -> tuple[Int[Array, "..."], Bool[Array, ""]]:
    """Check indices. Traced ones out of range clear the flag, and are made safe to look up."""
    index = checks.integers(name, x, shape)
    valid = valid & checks.in_range(name, cast(index, np.int64), size)
    return cast(index, np.int32).clip(0, size - 1), valid
