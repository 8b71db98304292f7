"""The models of published comparisons of off-policy estimators, and noise for any model."""

import dataclasses

import numpy as np

from jaxoff.data import checks
from jaxoff.data.layout import check_cells
from jaxoff.data.mdp import MDP, check_model
from jaxoff.envs.synthetic import from_grid
from jaxoff.runtime import ArrayLike, cast, namespace, promoting

_MAX_POINTS = 64


@promoting
def model_win(*, discount: ArrayLike = 1.0) -> MDP:
    """Return ModelWin (Thomas and Brunskill, 2016), which is studied over 20 steps.

    From state 0, action 0 wins 1 with probability 0.4 and action 1 with 0.6; otherwise it loses 1.
    A win leads to state 1 and a loss to state 2, from which both actions return and pay nothing.

    >>> print(f"{jo.value(jo.envs.model_win(), [1, 1, 1], horizon=20):.1f}")
    2.0
    """
    state, action, lost = np.indices((3, 2, 2))
    probability = np.where(action == lost, 0.4, 0.6)
    playing = state == 0
    return from_grid(
        state, action, playing * (1 + lost), probability, playing * (1.0 - 2 * lost), discount
    )


@promoting
def model_fail(*, discount: ArrayLike = 1.0) -> MDP:
    """Return ModelFail (Thomas and Brunskill, 2016). Study it with `observation=[0, 0, 0, 1]`.

    From state 0, action 0 leads to state 1 and action 1 to state 2. The second step pays 1 in
    state 1 and -1 in state 2, whatever its action, and ends the episode in state 3.

    >>> float(jo.value(jo.envs.model_fail(), [1, 0, 0, 0]))
    -1.0
    """
    state, action = np.indices((3, 2))
    next_state, reward = np.where(state == 0, 1 + action, 3), np.array([0.0, 1, -1])[state]
    return from_grid(state, action, next_state, 1.0, reward, discount, state > 0)


@promoting
def graph(
    length: int = 10, *, slip: ArrayLike = 0, sparse: bool = False, discount: ArrayLike = 0.98
) -> MDP:
    """Return the Graph domain (Voloshin, Le, Jiang and Yue, 2021), of `length` steps.

    After step t an episode is in the odd state 2 t - 1 or the even state 2 t. Action 0 heads for
    the odd one and action 1 for the even one, and each gets the other with probability `slip`.
    Entering an odd state pays 1 and an even one -1, unless rewards are `sparse`. The last step
    pays in that way for the state that it leaves, and ends in state 2 `length` - 1.

    >>> float(jo.value(jo.envs.graph(3, discount=1), [0] * 6))
    3.0
    """
    length, slip = checks.whole_number("length", length, 2), checks.scalar("slip", slip, 0, 1)
    check_cells(8 * length)
    state, action, even = np.indices((2 * length - 1, 2, 2))
    last = state >= 2 * length - 3
    next_state = np.where(last, 2 * length - 1, (state + 1) // 2 * 2 + 1 + even)
    reward = np.where(last, 2.0 * (state % 2) - 1, 0 if sparse else 1 - 2 * even)
    probability = namespace(slip).where(action == even, 1 - slip, slip)
    return from_grid(state, action, next_state, probability, reward, discount, last)


@promoting
def noisy(mdp: MDP, scale: ArrayLike, *, points: int = 5) -> MDP:
    """Add independent noise of mean 0 to every reward, which leaves all values as they are.

    The noise takes the values of Gauss-Hermite quadrature, so its first 2 `points` - 1 moments are
    a normal distribution's. Each outcome becomes `points` outcomes, and the result is an ordinary
    model: its counts are sampled exactly, and its rewards are bounded.

    Args:
        mdp: The model.
        scale: The standard deviation: one number, or [S, A].
        points: How many values the noise takes. With 2 it is plus or minus `scale`.

    >>> mdp = jo.envs.noisy(jo.envs.figure_one(1.0), 0.5, points=2)
    >>> sorted(set(jo.sample_episodes(jax.random.key(0), mdp, [0, 0], 20).reward.tolist()))
    [0.5, 1.5]
    """
    check_model(mdp)
    mdp, points = mdp.unshared(), checks.whole_number("points", points, 2)
    if points > _MAX_POINTS:
        raise ValueError(f"points is {points:,}, and the limit is {_MAX_POINTS}")
    check_cells(points * mdp.probability.size)
    scale = checks.numeric("scale", scale, (), mdp.available.shape)
    scale, dtype = checks.number("scale", scale, 0, np.inf, "[)"), mdp.probability.dtype
    xp, layout = namespace(mdp, scale), mdp.layout
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    nodes, weights = (
        np.tile(x, mdp.probability.shape[1]).astype(dtype)[None]
        for x in (nodes, weights / weights.sum())
    )
    paid = 0 * mdp.probability if mdp.cell_reward is None else mdp.cell_reward
    cells = layout.next_state, layout.terminated, mdp.probability, paid
    next_state, terminated, probability, paid = (namespace(x).repeat(x, points, 1) for x in cells)
    return dataclasses.replace(
        mdp,
        layout=dataclasses.replace(layout, next_state=next_state, terminated=terminated),
        probability=probability * weights,
        cell_reward=paid + layout.per_cell(cast(scale, dtype) * mdp.available) * nodes,
        discount=checks.discount_factor(mdp.discount, ~xp.isnan(scale).any()),
    )
