"""Makes logs of other libraries' datasets and buffers, without importing those libraries."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.rollouts import Autoreset, link, rollout_shape
from jaxoff.logs.assembly import Ends, RawRows, assemble
from jaxoff.logs.labels import Coded, coded, components, leaves_of
from jaxoff.logs.log import Log
from jaxoff.runtime import ArrayLike

_BUFFER_ROLES = ("state", "action", "reward", "terminated", "truncated")
_BUFFER_EXTRAS = ("final_state", "behavior_probability")


def from_arrays(
    observations: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    terminals: ArrayLike,
    timeouts: ArrayLike,
    *,
    behavior_probability: ArrayLike = None,
) -> Log:
    """Read episodes that lie end to end in flat arrays, as in D4RL and d3rlpy.

    The observation after an end belongs to another episode, so a step that timed out is censored.
    An observation or action of several numbers becomes a tuple.

    >>> jo.logs.from_arrays([0, 1, 0], [0, 0, 1], [0.0, 1.0, 0.5], [0, 1, 0], [0, 0, 1])
    Log(2 episodes, 3 steps, 2 states, 2 actions)
    """
    named = {"rewards": rewards, "terminals": terminals, "timeouts": timeouts}
    named["behavior_probability"] = behavior_probability
    flat = {name: _squeezed(x) for name, x in named.items() if x is not None}
    shape = checks.numeric("rewards", flat["rewards"]).shape
    if len(shape) != 1:
        raise ValueError(f"rewards has shape {shape}; for [T, B] arrays use jo.logs.from_rollout")
    return from_rollout(
        components("observations", observations, shape),
        components("actions", actions, shape),
        _numbers("rewards", flat["rewards"], shape),
        checks.mask("terminals", flat["terminals"], shape),
        checks.mask("timeouts", flat.get("timeouts"), shape),
        autoreset="same_step",
        fresh=True,
        behavior_probability=flat.get("behavior_probability"),
    )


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
) -> Log:
    """Read [T, B] rollouts of environments that reset themselves, as gymnax's do.

    The arguments are those of `count_rollout`, but states and actions may be any labels, arrays
    with further axes, or trees of such arrays.

    >>> state, end = np.array([[0], [1], [0]]), np.array([[False], [True], [False]])
    >>> log = jo.logs.from_rollout(state, 0 * state, 1.0 * end, end, end, autoreset="same_step")
    >>> log.episodes.initial_state.tolist()  # The first episode was already running.
    [-1, 0]
    """
    shape = rollout_shape("reward", np.shape(reward))
    terminated = checks.mask("terminated", terminated, shape)
    ended = terminated | checks.mask("truncated", truncated, shape)
    codes, labels = _rollout_states(state, last_state, final_state, ended)
    links = link(codes[0], ended, codes[1], codes[2], fresh, autoreset)
    if final_state is not None and len(shape) == 2:
        _check_axes(state, final_state, ended)
    # Each environment's steps, one after the other, without the rows that only reset.
    index = np.arange(ended.size).reshape(shape).T[links.real.T]
    if not len(index):
        raise ValueError("the rollout has no row that is known to be a step")
    first = links.first.ravel()[index]
    heads = first | np.append(True, np.diff(index % ended[0].size) != 0)

    def error(role: str, row: int, message: str) -> ValueError:
        at = ", ".join(map(str, np.unravel_index(index[row], shape)))
        return ValueError(f"{role}[{at}]: {message}")

    actions, probability = coded("action", components("action", action, shape)), None
    if behavior_probability is not None:
        probability = _numbers("behavior_probability", behavior_probability, shape).ravel()[index]
    rows = RawRows(
        error,
        episode=Coded(heads.cumsum() - 1, range(heads.sum())),
        state=Coded(codes[0].ravel()[index], labels),
        action=Coded(actions.codes[index], actions.labels),
        reward=_numbers("reward", reward, shape).ravel()[index],
        next_state=Coded(links.next_state.ravel()[index], labels),
        terminated=terminated.ravel()[index],
        behavior_probability=probability,
        joined=~first,
    )
    resets = ended.size - len(index)
    unused = {"rows that only reset an environment, or might": resets} if resets else {}
    return dataclasses.replace(assemble(rows), unused=unused)


def _check_axes(state: Any, final_state: Any, ended: Bool[np.ndarray, " T *B"]) -> None:
    """Refuse [B, T] arrays. gymnax's final observation is the next one wherever nothing ends."""
    now, then = (components("state", x, ended.shape) for x in (state, final_state))

    def leads_on(axes: tuple[int, int]) -> np.ndarray:
        parts = zip(now, then, strict=True)
        same = [a.transpose(axes)[1:] == b.transpose(axes)[:-1] for a, b in parts]
        return np.all(same, axis=0)[~ended.transpose(axes)[:-1]]

    across = leads_on((1, 0))
    if across.size >= 100 and across.all() and not leads_on((0, 1)).all():
        raise ValueError("the steps run along the second axis; transpose the arrays to [T, B]")


def _rollout_states(
    state: Any, last_state: Any, final_state: Any, ended: Bool[np.ndarray, " T *B"]
) -> tuple[list[Any], Any]:
    """Code the three kinds of observation together, each in its own shape."""
    groups: dict[str, list[np.ndarray]] = {"state": components("state", state, ended.shape)}
    if last_state is not None:
        groups["last_state"] = components("last_state", last_state, ended.shape[1:])
    if final_state is not None:
        groups["final_state"] = [
            x[ended] for x in components("final_state", final_state, ended.shape)
        ]
    if len({len(group) for group in groups.values()}) > 1:
        raise ValueError(f"{' and '.join(groups)} differ in the shape of one observation")
    joined = [
        np.concatenate([x.ravel() for x in parts]) for parts in zip(*groups.values(), strict=True)
    ]
    codes, labels = coded("state", joined)
    own, rest = codes[: ended.size].reshape(ended.shape), codes[ended.size :]
    last = final = None
    if last_state is not None:
        last, rest = rest[: ended[0].size].reshape(ended.shape[1:]), rest[ended[0].size :]
    if final_state is not None:
        final = np.full(ended.shape, -1, np.int32)
        final[ended] = rest
    return [own, last, final], labels


def from_flashbax(
    buffer_state: Any,
    *,
    autoreset: Autoreset,
    columns: Mapping[str, str | Callable[[Any], Any]] | None = None,
) -> Log:
    """Read the written part of a flashbax trajectory or flat buffer, oldest row first.

    The oldest row of a ring need not start an episode, and is not taken to.

    Args:
        buffer_state: The buffer's state.
        autoreset: As in `count_rollout`.
        columns: For the roles `state`, `action`, `reward`, `terminated`, `truncated`, and
            optionally `final_state` and `behavior_probability`: the field of the experience that
            holds it, if it has another name, or a function of the experience.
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
    return from_rollout(**fields, autoreset=autoreset)


def _field(experience: Any, name: str | Callable[[Any], Any]) -> Any:
    if callable(name):
        return name(experience)
    return (
        experience.get(name) if isinstance(experience, Mapping) else getattr(experience, name, None)
    )


def from_minari(dataset: Any, *, ends: Ends = None) -> Log:
    """Read a Minari dataset, or any iterable of its episodes.

    An episode that lacks its last observation has its last step censored. One that lacks a flag
    was cut off, unless `ends` is "terminated".
    """
    episodes = list(dataset.iterate_episodes() if hasattr(dataset, "iterate_episodes") else dataset)
    if not episodes:
        raise ValueError("the dataset has no episodes")
    observations, actions, rewards, terminated, truncated = zip(
        *map(_minari_steps, episodes), strict=True
    )
    lengths = np.array([len(x) for x in rewards])
    seen = np.array([len(x[0]) for x in observations])
    episode = np.repeat(np.arange(len(episodes)), lengths)
    step = np.arange(len(episode)) - (lengths.cumsum() - lengths)[episode]
    place = (seen.cumsum() - seen)[episode] + step

    def error(role: str, row: int, message: str) -> ValueError:
        return ValueError(f"the dataset's {role} at step {step[row]}: {message}")

    codes, labels = coded("observation", list(map(np.concatenate, zip(*observations, strict=True))))
    following = np.where(step + 1 < seen[episode], np.roll(codes, -1)[place], -1)
    rows = RawRows(
        error,
        episode=Coded(episode, [x.id for x in episodes]),
        state=Coded(codes[place], labels),
        action=coded("action", list(map(np.concatenate, zip(*actions, strict=True)))),
        reward=np.concatenate(rewards),
        next_state=Coded(following, labels),
        terminated=np.concatenate(terminated),
        truncated=np.concatenate(truncated),
    )
    return assemble(rows, ends)


def _minari_steps(episode: Any) -> tuple[Any, ...]:
    name, length = f"episode {episode.id}'s ", len(episode.rewards)
    seen = len(leaves_of(episode.observations)[0])
    if seen not in (length, length + 1) or not length:
        raise ValueError(f"episode {episode.id} has {seen} observations for {length} steps")
    return (
        components(name + "observations", episode.observations, (seen,)),
        components(name + "actions", episode.actions, (length,)),
        _numbers(name + "rewards", episode.rewards, (length,)),
        checks.mask(name + "terminations", episode.terminations, (length,)),
        checks.mask(name + "truncations", episode.truncations, (length,)),
    )


def _numbers(name: str, x: ArrayLike, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
    numbers = checks.numeric(name, x, shape).astype(np.float64, copy=False)
    checks.finite(name, numbers)
    return numbers


def _squeezed(x: ArrayLike) -> np.ndarray:
    x = np.asarray(x)
    return x[:, 0] if x.shape[1:] == (1,) else x
