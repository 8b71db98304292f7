"""Makes logs of other libraries' datasets and buffers, without importing those libraries."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.rollouts import Autoreset, check_rollout, link, rollout_shape
from jaxoff.logs.assembly import from_steps
from jaxoff.logs.audit.buffers import (
    after_terminals,
    check_final_states,
    check_sequence,
    check_terminal_runs,
)
from jaxoff.logs.audit.flags import check_flags
from jaxoff.logs.labels import Coded
from jaxoff.logs.layouts import as_steps
from jaxoff.logs.log import Log, Origin
from jaxoff.logs.observations import (
    Components,
    at_ends,
    coded,
    components,
    end_to_end,
    finite_numbers,
    is_ragged,
    named_columns,
    observed,
)
from jaxoff.logs.rows import RawRows, numbered
from jaxoff.runtime import ArrayLike

_BUFFER_ROLES = ("state", "action", "reward", "terminated", "truncated")
_BUFFER_EXTRAS = ("final_state", "behavior_probability")


def from_arrays(
    observations: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    terminals: ArrayLike,
    timeouts: ArrayLike = None,
    *,
    behavior_probability: ArrayLike = None,
    terminal_runs: Literal["first", "episodes"] | None = None,
    check: bool = True,
) -> Log:
    """Read episodes that lie end to end in flat arrays, as in D4RL and d3rlpy.

    The observation after an end belongs to another episode, so a step that timed out is censored.
    An observation or action of several numbers becomes a tuple. Measurements that seldom repeat
    become the log's features instead.

    Args:
        observations: [T], with further axes or as a tree of such arrays.
        actions: Likewise.
        rewards: [T].
        terminals: [T].
        timeouts: [T]; by default there are none.
        behavior_probability: [T].
        terminal_runs: What several terminals in a row mean. "first" ends the episode at the first
            and leaves the rest out, up to the timeout if timeouts close such runs, as in AntMaze.
            "episodes" takes each for an episode of one step, which is the default if they look so.
        check: Refuse terminals and timeouts that seem to be swapped.

    >>> jo.logs.from_arrays([0, 1, 0], [0, 0, 1], [0.0, 1.0, 0.5], [0, 1, 0], [0, 0, 1])
    Log(2 episodes, 3 steps, 2 states, 2 actions)
    """
    checks.one_of("terminal_runs", terminal_runs, "first", "episodes", None)
    shape = checks.numeric("rewards", _squeezed(rewards)).shape
    if len(shape) != 1:
        raise ValueError(f"rewards has shape {shape}; for [T, B] arrays use jo.logs.from_rollout")
    parts = components("observations", observations, shape), components("actions", actions, shape)
    reward = finite_numbers("rewards", _squeezed(rewards), shape)
    ended = checks.mask("terminals", _squeezed(terminals), shape)
    cut = ended & False if timeouts is None else checks.mask("timeouts", _squeezed(timeouts), shape)
    probability = None if behavior_probability is None else _squeezed(behavior_probability)
    rows = _rollout_rows(
        *parts, reward, ended, cut, "same_step", None, None, True, probability, False
    )
    if terminal_runs is None:
        check_terminal_runs(rows.state.codes, reward, ended, cut)
    elif terminal_runs == "first":
        again = after_terminals(ended, cut)
        if (again & cut).any():
            played = rows.changed(episode=numbered(np.append(True, cut[:-1])))
            again = played.since(np.roll(ended, 1) & ~played.first)
        rows = rows.without(again, "rows after their episode's termination")
    return _log(rows, *parts, check)


def from_rollout(
    state: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    autoreset: Autoreset,
    last_state: ArrayLike = None,
    final_state: ArrayLike = None,
    fresh: ArrayLike = False,
    behavior_probability: ArrayLike = None,
    check: bool = True,
) -> Log:
    """Read [T, B] rollouts of environments that reset themselves, as gymnax's do.

    The arguments are those of `count_rollout`, but states and actions may be any labels, arrays
    with further axes, or trees of such arrays. `final_state` may be a list of each step's
    `info.get("final_obs")` from Gymnasium. `check` also refuses flags that seem to be swapped.

    >>> state, end = np.array([[0], [1], [0]]), np.array([[False], [True], [False]])
    >>> log = jo.logs.from_rollout(state, 0 * state, 1.0 * end, end, end, autoreset="same_step")
    >>> log.episodes.initial_state.tolist()  # The first episode was already running.
    [-1, 0]
    """
    shape = rollout_shape("reward", np.shape(reward))
    parts = components("state", state, shape), components("action", action, shape)
    rows = _rollout_rows(
        *parts, finite_numbers("reward", reward, shape),
        checks.mask("terminated", terminated, shape), checks.mask("truncated", truncated, shape),
        autoreset, last_state, final_state, fresh, behavior_probability, check,
    )  # fmt: skip
    return _log(rows, *parts, check)


def _rollout_rows(
    state: Components,
    action: Components,
    reward: Float[np.ndarray, " T *B"],
    terminated: Bool[np.ndarray, " T *B"],
    truncated: Bool[np.ndarray, " T *B"],
    autoreset: Autoreset,
    last_state: Any,
    final_state: Any,
    fresh: ArrayLike,
    probability: ArrayLike,
    check: bool,
) -> RawRows:
    """Return each environment's steps, one after the other, without the rows that only reset."""
    shape, ended = rollout_shape("reward", reward.shape), terminated | truncated
    codes, labels, measurements = _rollout_states(state, last_state, final_state, ended)
    links, actions = (
        link(codes[0], ended, codes[1], codes[2], fresh, autoreset),
        coded("action", action),
    )
    if check:
        check_rollout(
            codes[0], actions.codes.reshape(shape), reward, terminated, ended, links, autoreset
        )
        if final_state is not None and len(shape) == 2 and not is_ragged(final_state):
            check_final_states(state, final_state, ended)
    index = np.arange(ended.size).reshape(shape).T[links.real.T]
    if not len(index):
        raise ValueError("the rollout has no row that is known to be a step")
    first, resets = links.first.ravel()[index], ended.size - len(index)

    def error(role: str, row: int, message: str) -> ValueError:
        return ValueError(f"{role}[{', '.join(map(str, np.unravel_index(row, shape)))}]: {message}")

    if probability is not None:
        probability = finite_numbers("behavior_probability", probability, shape).ravel()[index]
    return RawRows(
        error,
        episode=numbered(first | np.append(True, np.diff(index % ended[0].size) != 0)),
        state=Coded(codes[0].ravel()[index], labels),
        action=Coded(actions.codes[index], actions.labels),
        reward=reward.ravel()[index],
        next_state=Coded(links.next_state.ravel()[index], labels),
        terminated=terminated.ravel()[index],
        truncated=truncated.ravel()[index],
        behavior_probability=probability,
        joined=~first,
        origin=index,
        unused={"rows that only reset an environment, or might": resets} if resets else {},
        measurements=measurements,
    )


def _log(rows: RawRows, state: Components, action: Components, check: bool) -> Log:
    rows = as_steps(rows, "error")
    if check:
        check_flags(rows, "pass check=False")
    origin = Origin(state[0].size, rows.origin)
    return from_steps(rows, None).described(named_columns(state, action), origin)


def _rollout_states(
    state: Components, last_state: Any, final_state: Any, ended: Bool[np.ndarray, " T *B"]
) -> tuple[list[Any], Any, dict[str, np.ndarray] | None]:
    """Code the three kinds of observation together, each in its own shape."""
    groups: dict[str, list[np.ndarray]] = {"state": state}
    if last_state is not None:
        groups["last_state"] = components("last_state", last_state, ended.shape[1:])
    if final_state is not None and ended.any():
        groups["final_state"] = at_ends("final_state", final_state, ended)
    if len({len(group) for group in groups.values()}) > 1:
        raise ValueError(f"{' and '.join(groups)} differ in the shape of one observation")
    parts = list(map(end_to_end, zip(*groups.values(), strict=True)))
    (codes, labels), measurements = observed("state", parts, state.names)
    own, rest = codes[: ended.size].reshape(ended.shape), codes[ended.size :]
    last = final = None
    if last_state is not None:
        last, rest = rest[: ended[0].size].reshape(ended.shape[1:]), rest[ended[0].size :]
    if final_state is not None:
        final = np.full(ended.shape, -1, np.int32)
        final[ended] = rest
    return [own, last, final], labels, measurements


def from_flashbax(
    buffer_state: Any,
    *,
    autoreset: Autoreset,
    columns: Mapping[str, str | Callable[[Any], Any]] | None = None,
    check: bool = True,
) -> Log:
    """Read the written part of a flashbax trajectory or flat buffer, oldest row first.

    The oldest row of a ring need not start an episode, and is not taken to.

    Args:
        buffer_state: The buffer's state.
        autoreset: As in `count_rollout`.
        columns: For the roles `state`, `action`, `reward`, `terminated`, `truncated`, and
            optionally `final_state` and `behavior_probability`: the field of the experience that
            holds it, if it has another name, or a function of the experience.
        check: As in `from_rollout`. It also refuses what may be an item buffer, whose state has
            the same form as that of a buffer of one environment.
    """
    columns = dict(columns or {})
    if unknown := set(columns) - {*_BUFFER_ROLES, *_BUFFER_EXTRAS}:
        roles = ", ".join(_BUFFER_ROLES + _BUFFER_EXTRAS)
        raise ValueError(f"columns has the key {unknown.pop()!r}; the roles are {roles}")
    if np.ndim(getattr(buffer_state, "current_index", [])):
        raise TypeError("expected the state of one flashbax trajectory buffer or flat buffer")
    newest, full = int(buffer_state.current_index), bool(buffer_state.is_full)
    if not newest and not full:
        raise ValueError("the buffer is empty")

    def in_order(x: Any) -> np.ndarray:
        x = np.asarray(x).swapaxes(0, 1)
        return np.roll(x, -newest, axis=0) if full else x[:newest]

    fields = {}
    for role in _BUFFER_ROLES + _BUFFER_EXTRAS:
        field = _field(buffer_state.experience, columns.get(role, role))
        if field is None and (role in _BUFFER_ROLES or role in columns):
            raise ValueError(
                f"the buffer's experience has no field {columns.get(role, role)!r}; "
                f"name the one that holds the {role} with columns={{'{role}': ...}}"
            )
        fields[role] = jax.tree.map(in_order, field)
    log = from_rollout(**fields, autoreset=autoreset, check=check)
    if check and fields["reward"].shape[1] == 1:
        check_sequence(log.episodes)
    return log


def _field(experience: Any, name: str | Callable[[Any], Any]) -> Any:
    if callable(name):
        return name(experience)
    return (
        experience.get(name) if isinstance(experience, Mapping) else getattr(experience, name, None)
    )


def _squeezed(x: ArrayLike) -> np.ndarray:
    x = np.asanyarray(x)
    return x[:, 0] if x.shape[1:] == (1,) else x
