"""Makes a log of a Minari dataset, without importing Minari."""

from typing import Any

import numpy as np

from jaxoff.data import checks
from jaxoff.logs.assembly import assemble
from jaxoff.logs.labels import Coded
from jaxoff.logs.log import Log
from jaxoff.logs.observations import (
    coded,
    components,
    finite_numbers,
    leaves_of,
    named_columns,
    observed,
)
from jaxoff.logs.rows import Ends, RawRows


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

    parts = list(map(np.concatenate, zip(*observations, strict=True)))
    (codes, labels), measurements = observed("observation", parts, observations[0].names)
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
        measurements=measurements,
    )
    return assemble(rows, ends).described(named_columns(observations[0], actions[0]), None)


def _minari_steps(episode: Any) -> tuple[Any, ...]:
    name, length = f"episode {episode.id}'s ", len(episode.rewards)
    seen = len(leaves_of(episode.observations)[0])
    if seen not in (length, length + 1) or not length:
        raise ValueError(f"episode {episode.id} has {seen} observations for {length} steps")
    return (
        components(name + "observations", episode.observations, (seen,)),
        components(name + "actions", episode.actions, (length,)),
        finite_numbers(name + "rewards", episode.rewards, (length,)),
        checks.mask(name + "terminations", episode.terminations, (length,)),
        checks.mask(name + "truncations", episode.truncations, (length,)),
    )
