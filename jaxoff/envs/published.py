"""Models that other packages publish: Gymnasium's transition tables, and ICU-Sepsis."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxoff.data.mdp import MDP
from jaxoff.extras import locate_extra, require_extra
from jaxoff.runtime import ArrayLike

# These wrappers only check, record, render or cut off episodes. A subclass might do more.
_HARMLESS = (
    "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "RecordEpisodeStatistics",
    "RecordVideo", "RenderCollection", "HumanRendering",
)  # fmt: skip
_FIRST_TERMINAL = 713  # Death, survival, and a sink that follows both.


def from_gymnasium(env: Any, discount: ArrayLike = 0.99, *, initial: ArrayLike = None) -> MDP:
    """Return the model of an environment, or of its id, that lists its transitions in `P`.

    The time limit is no part of the model: use `horizon` to evaluate within it, and `step_limit`
    to sample within it. `initial` replaces the environment's start distribution.

    >>> jo.envs.from_gymnasium("FrozenLake-v1", discount=0.99).num_states
    16
    """
    gymnasium = require_extra("gymnasium", "gymnasium")
    if isinstance(env, str):
        try:
            env = gymnasium.make(env)
        except gymnasium.error.Error as error:
            raise ValueError(f"Gymnasium cannot make {env!r}: {error}") from None
    _refuse_if_unfaithful(env, gymnasium)
    core = env.unwrapped
    if initial is None:
        initial = getattr(core, "initial_state_distrib", None)
    if initial is None:
        raise ValueError(f"{type(core).__name__} has no initial_state_distrib; pass initial")
    rows = [
        (state, action, next_state, probability, reward, terminated)
        for state, actions in _numbered(core.P)
        for action, outcomes in _numbered(actions)
        for probability, next_state, reward, terminated in outcomes
    ]
    state, action, next_state, probability, reward, ends = map(np.array, zip(*rows, strict=True))
    # A state whose every transition stays, pays 0 and terminates, like a lake's hole, is terminal.
    idle = ends.astype(bool) & (next_state == state) & (reward == 0)
    kept = np.isin(state, state[~idle])
    ends = ends.astype(bool) | np.isin(next_state, state[~kept])
    return MDP.from_edges(
        state[kept],
        action[kept],
        next_state[kept],
        probability[kept],
        reward[kept],
        discount,
        initial,
        ends[kept],
        num_states=len(core.P),
        num_actions=int(action.max()) + 1,
    )


def _numbered(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else enumerate(table)


def _refuse_if_unfaithful(env: Any, gymnasium: Any) -> None:
    core = getattr(env, "unwrapped", env)
    name = type(core).__name__
    if not hasattr(core, "P"):
        raise ValueError(f"{name} has no transition table `P`, so its model is not known")
    if getattr(core, "fickle_passenger", False):
        raise ValueError(f"{name} with fickle_passenger does not follow its transition table")
    harmless = [getattr(gymnasium.wrappers, wrapper) for wrapper in _HARMLESS]
    while env is not core:
        if type(env) not in harmless:
            raise ValueError(
                f"{type(env).__name__} may change the states, actions or rewards that the "
                f"transition table of {name} describes; pass env.unwrapped for the model without it"
            )
        env = env.env


def icu_sepsis(*, discount: ArrayLike = 1.0) -> MDP:
    """Return the model: 716 states, 25 actions, and a reward of 1 for survival.

    As in the package, an action that clinicians rarely took in a state leads where their usual
    ones do on average.

    >>> jo.envs.icu_sepsis().available.shape
    (716, 25)
    """
    transition, reward, initial = _load("tx_mat", "r_mat", "d_0")
    terminal = np.arange(len(initial)) >= _FIRST_TERMINAL
    return MDP.from_dense(transition, reward, discount, initial, terminal)


def icu_sepsis_expert() -> Float[np.ndarray, "S A"]:
    """Return the clinicians' policy.

    >>> jo.envs.icu_sepsis_expert().shape
    (716, 25)
    """
    return _load("expert_policy")[0]


def _load(*names: str) -> list[np.ndarray]:
    # Importing the package would import the legacy `gym` too.
    folder: Path = locate_extra("icu_sepsis", "sepsis")
    with np.load(folder / "envs" / "assets" / "dynamics.npz", allow_pickle=False) as arrays:
        return [arrays[name] for name in names]
