"""Small families of models that need no other package."""

from collections.abc import Sequence

import numpy as np

from jaxoff.data import checks
from jaxoff.data.layout import check_cells
from jaxoff.data.mdp import MDP
from jaxoff.runtime import ArrayLike, namespace, promoting


@promoting
def chain(num_states: int = 5, *, success: ArrayLike = 0.8, discount: ArrayLike = 0.9) -> MDP:
    """Return a line that starts at 0, where state s pays s / (S - 1).

    Action 0 moves left and action 1 right with probability `success`; otherwise the state stays.

    >>> jo.envs.chain(3).reward.tolist()
    [[0.0, 0.0], [0.5, 0.5], [1.0, 1.0]]
    """
    size = checks.whole_number("num_states", num_states, 2)
    success = checks.scalar("success", success, 0, 1)
    check_cells(4 * size)
    state, action, moved = np.indices((size, 2, 2))
    next_state = np.clip(state + moved * (2 * action - 1), 0, size - 1)
    probability = namespace(success).where(moved, success, 1 - success)
    return from_grid(state, action, next_state, probability, state / (size - 1), discount)


@promoting
def figure_one(sigma: ArrayLike = 0.5, *, discount: ArrayLike = 1.0) -> MDP:
    """Return Figure 1 of Karabag and Topcu, where the sample mean is biased.

    The one action leaves state 0 for good with probability `sigma`, and otherwise stays. Each
    step there pays 1, so at discount 1 the value is 1 / sigma.

    >>> jo.envs.figure_one(0.25).to_dense()[0, 0].tolist()
    [0.75, 0.25]
    """
    sigma, leaves = checks.scalar("sigma", sigma, 0, 1), np.arange(2)
    probability = namespace(sigma).where(leaves, sigma, 1 - sigma)
    return from_grid(0, 0, leaves, probability, 1.0, discount, terminated=leaves == 1)


@promoting
def gridworld(
    height: int = 5,
    width: int | None = None,
    *,
    slip: ArrayLike = 0.2,
    pits: Sequence[tuple[int, int]] = (),
    discount: ArrayLike = 0.95,
) -> MDP:
    """Return a grid, square by default, to cross from the top left to the bottom right.

    State `row * width + column` has the actions up, right, down and left. A move slips to either
    side with probability `slip / 2`, and a wall stops it. Entering the goal pays 1, and entering
    one of the `pits`, given as (row, column), pays -1; both end the episode.

    >>> jo.envs.gridworld(2, pits=[(0, 1)]).terminal.tolist()
    [False, True, False, True]
    """
    height = checks.whole_number("height", height, 1)
    width = checks.whole_number(
        "width", height if width is None else width, 2 if height == 1 else 1
    )
    check_cells(12 * height * width)
    slip, prize = checks.scalar("slip", slip, 0, 1), np.zeros(height * width)
    prize[-1] = 1
    for row, column in pits:
        if not (
            0 <= row < height and 0 <= column < width and 0 < row + column < height + width - 2
        ):
            raise ValueError(f"pit {(row, column)} is off the grid, or on its start or goal")
        prize[row * width + column] = -1
    state = np.flatnonzero(prize == 0).astype(np.int32)[:, None, None]
    action, turn = np.arange(4, dtype=np.int8)[:, None], np.array([0, 1, 3])
    down, right = np.array([[-1, 0, 1, 0], [0, 1, 0, -1]], np.int8)[:, (action + turn) % 4]
    next_state = np.clip(state // width + down, 0, height - 1) * width
    next_state += np.clip(state % width + right, 0, width - 1)
    probability, reward = namespace(slip).where(turn == 0, 1 - slip, slip / 2), prize[next_state]
    return from_grid(state, action, next_state, probability, reward, discount, reward != 0)


@promoting
def riverswim(num_states: int = 6, *, discount: ArrayLike = 0.95) -> MDP:
    """Return RiverSwim (Strehl and Littman, 2008), started at the near bank, state 0.

    Action 0 drifts left, and pays 5 for staying at the near bank. Action 1 swims right with
    probability 0.3 and is pushed back with 0.1, or 0.7 at the far bank, where staying pays 10,000.

    >>> jo.envs.riverswim().reward[[0, -1]].tolist()
    [[5.0, 0.0], [0.0, 3000.0]]
    """
    size = checks.whole_number("num_states", num_states, 2)
    check_cells(6 * size)
    state, action, move = np.meshgrid(range(size), range(2), [-1, 0, 1], indexing="ij")
    probability = np.tile([[1, 0, 0], [0.1, 0.6, 0.3]], (size, 1, 1))
    probability[-1, 1] = 0.7, 0, 0.3
    reward = np.zeros_like(probability)
    reward[0, 0, 0], reward[-1, 1, 2] = 5, 10_000
    next_state = np.clip(state + move, 0, size - 1)
    return from_grid(state, action, next_state, probability, reward, discount)


def from_grid(
    state: ArrayLike,
    action: ArrayLike,
    next_state: ArrayLike,
    probability: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    terminated: ArrayLike = False,
) -> MDP:
    """Call `from_edges` on columns that broadcast against each other."""
    columns = (state, action, next_state, probability, reward, terminated)
    shape = np.broadcast_shapes(*map(np.shape, columns))
    flat = [namespace(x).broadcast_to(x, shape).ravel() for x in columns]
    return MDP.from_edges(flat[0], flat[1], flat[2], flat[3], flat[4], discount, 0, flat[5])
