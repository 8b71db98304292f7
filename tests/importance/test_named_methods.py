"""On a table, FQE, LSTD and DICE are the model-based estimate. Each is run here on the steps."""

import jax
import numpy as np
import pytest

import jaxoff as jo
from tests.helpers import random_tables

DISCOUNT, STATES, ACTIONS = 0.8, 6, 3
TRANSITION, _, START, TARGET = random_tables(2, STATES, ACTIONS)
PAYS = np.random.default_rng(0).normal(size=TRANSITION.shape)
MODEL = jo.MDP.from_dense(TRANSITION, PAYS, DISCOUNT, START, np.arange(STATES) == 5)


def fitted_q(here, following, reward, start):
    q, regress = np.zeros(here.shape[1]), np.linalg.pinv(here)
    for _ in range(200):
        q = regress @ (reward + DISCOUNT * following @ q)
    return start @ q


def lstd(here, following, reward, start):
    system = here.T @ (here - DISCOUNT * following)
    return start @ np.linalg.solve(system + np.diag(~here.any(axis=0)), here.T @ reward)


def dual_dice(here, following, reward, start):
    """Minimise mean((nu - B nu)^2) / 2 - start . nu; the residuals are the ratios."""
    seen = here.any(axis=0)
    backed_up = here @ np.linalg.pinv(here) @ following  # The saddle point's inner maximum.
    residual = (here - DISCOUNT * backed_up)[:, seen]
    nu = np.linalg.solve(residual.T @ residual / len(here), start[seen])
    return np.mean(residual @ nu * reward)


@pytest.mark.parametrize("method", [fitted_q, lstd, dual_dice])
@pytest.mark.parametrize(("size", "unseen"), [(200, "pooled"), (4, "terminate")])
def test_a_named_method_equals_the_model_based_estimate(x64, method, size, unseen):
    uniform = np.full((STATES, ACTIONS), 1 / ACTIONS)
    problem = jax.random.key(0), MODEL, uniform, 200
    whole = jax.device_get(jo.sample_episodes(*problem, step_limit=5, discount_stops=False))
    used = slice(whole.boundaries[size])
    steps = {x: getattr(whole, x)[used] for x in ("state", "action", "reward", "next_state")}
    ends = whole.terminated[used]
    episodes = jo.Episodes(
        **steps, terminated=ends, stopped=0 * ends > 0, boundaries=whole.boundaries[: size + 1],
        initial_state=whole.initial_state[:size], available=whole.available, overflow=np.False_,
        valid=np.True_,
    )  # fmt: skip
    one_hot = np.eye(STATES * ACTIONS).reshape(STATES, ACTIONS, -1)
    under_target = (one_hot * TARGET[..., None]).sum(axis=1)
    here = one_hot[episodes.state, episodes.action]
    assert here[:, : 5 * ACTIONS].any(axis=0).all() == (unseen == "pooled")
    following = under_target[episodes.next_state] * ~ends[:, None]
    found = method(here, following, episodes.reward, under_target[episodes.initial_state].mean(0))
    model = jo.estimate(jo.count(episodes), DISCOUNT, unseen=unseen)
    assert found == pytest.approx(float(jo.value(model, TARGET)), rel=1e-9)
