"""Checks flat arrays and buffers, which do not say how their rows belong together."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.episodes import Episodes
from jaxoff.data.rollout_checks import surprise
from jaxoff.logs.observations import Components, components

_FEWEST_RUNS, _SAMPLE, _MOST_ENVIRONMENTS = 3, 2**14, 64


def after_terminals(
    terminals: Bool[np.ndarray, " T"], timeouts: Bool[np.ndarray, " T"]
) -> Bool[np.ndarray, " T"]:
    """Mark the rows that flag a termination again, right after another."""
    return terminals & np.append(False, (terminals & ~timeouts)[:-1])


def check_terminal_runs(
    state: Int[np.ndarray, " T"],
    reward: Float[np.ndarray, " T"],
    terminals: Bool[np.ndarray, " T"],
    timeouts: Bool[np.ndarray, " T"],
) -> None:
    """Refuse runs of terminals that are unlike episodes of one step, as AntMaze's are."""
    again, first = (
        after_terminals(terminals, timeouts),
        np.append(True, (terminals | timeouts)[:-1]),
    )
    finished = terminals & ~first & ~timeouts
    if again.sum() < _FEWEST_RUNS or not finished[:-1].any():
        return
    elsewhere = ~np.isin(state[again], state[first & ~terminals])
    idle = (reward == np.roll(reward, 1)) | (reward == 0)
    if min(again[1:][finished[:-1]].mean(), elsewhere.mean(), idle[again].mean()) > 0.75:
        raise ValueError(
            f"terminals[{again.argmax()}] is one of a run, as in AntMaze, where the flag stays set "
            "while the agent is at its goal. To end each episode at its first terminal, pass "
            "terminal_runs='first'; if each is an episode of one step, terminal_runs='episodes'"
        )


def check_final_states(state: Components, final_state: Any, ended: Bool[np.ndarray, "T B"]) -> None:
    """Refuse [B, T] arrays. gymnax's final observation is the next one wherever nothing ends."""
    then = components("final_state", final_state, ended.shape)

    def leads_on(axes: tuple[int, int]) -> np.ndarray:
        parts = zip(state, then, strict=True)
        same = [a.transpose(axes)[1:] == b.transpose(axes)[:-1] for a, b in parts]
        return np.all(same, axis=0)[~ended.transpose(axes)[:-1]]

    across = leads_on((1, 0))
    if across.size >= 100 and across.all() and not leads_on((0, 1)).all():
        raise ValueError("the steps run along the second axis; transpose the arrays to [T, B]")


def check_sequence(episodes: Episodes) -> None:
    """Refuse a single lane unless each row says more of the next one than of any later one."""
    state, action = episodes.state[:_SAMPLE], episodes.action[:_SAMPLE]
    size = len(state) - (lags := min(_MOST_ENVIRONMENTS, len(state) // 4))
    inside = np.flatnonzero(~(episodes.terminated | episodes.truncated)[:size])
    if len(np.unique(state)) == 1 or not len(inside):
        return
    nats = [surprise(state[inside], action[inside], state[inside + k]) for k in range(1, lags + 1)]
    if lags < 4 or nats[0] >= min(min(nats[1:]), np.median(nats) - 4 * np.std(nats[lags // 2 :])):
        raise ValueError(
            "nothing shows that the buffer's rows are consecutive steps, which those of an item "
            "buffer are not. Pass its fields to jo.logs.read as a dict with a next_state, or for a "
            "flat or trajectory buffer of one environment, pass check=False"
        )
