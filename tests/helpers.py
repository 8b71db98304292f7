"""Models, dense NumPy oracles and checks that several test files use."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxoff as jo

# The reference chain of the docs: jo.envs.chain(), under these policies.
REF_BEHAVIOR, REF_TARGET = np.full((5, 2), 0.5), np.tile([0.2, 0.8], (5, 1))


def random_tables(seed, states=6, actions=3, density=0.5):
    """Return a sparse transition table, [S, A] rewards, a start law and a policy."""
    random = np.random.default_rng(seed)
    transition = random.random((states, actions, states))
    transition *= (random.random(transition.shape) < density) | (
        transition == transition.max(-1, keepdims=True)
    )
    transition /= transition.sum(-1, keepdims=True)
    start, policy = random.dirichlet(np.ones(states)), random.dirichlet(np.ones(actions), states)
    return transition, random.normal(size=(states, actions)), start, policy


def dense_values(transition, reward, discount, policy):
    """Solve the Bellman system with NumPy. Rows that sum to less than 1 terminate."""
    flow = np.einsum("sa,saq->sq", policy, transition)
    return np.linalg.solve(np.eye(len(flow)) - discount * flow, (policy * reward).sum(1))


def uniform(mdp):
    return mdp.available / np.maximum(mdp.available.sum(1, keepdims=True), 1)


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def logged(steps, num_states, num_actions):
    """Return one-step episodes from (state, action, reward, next_state, kind) tuples.

    The kind is "", "terminated" or "stopped"; a next state of -1 is not shown.
    """
    state, action, reward, next_state, kind = map(np.array, zip(*steps, strict=True))
    flags = kind == "terminated", kind == "stopped"
    return jo.Episodes(
        state, action, reward.astype(float), next_state, *flags, np.arange(len(state) + 1), state,
        np.ones((num_states, num_actions), bool), np.False_, np.True_,
    )  # fmt: skip


def assert_lowers_for_cuda(function, *args):
    """Check that it lowers for CUDA, with every matrix product at full precision."""
    text = jax.export.export(jax.jit(function), platforms=["cuda"])(*args).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert all("HIGHEST, HIGHEST" in line for line in products), products


def public_data(name):
    """Return a public data file that is kept beside the checkout, or skip the test."""
    path = Path(__file__).parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data file {name} is not beside this checkout")
    return path


def thin_estimate():
    """Return an estimate with pooled mass (state 1) and background mass (state 3)."""
    steps = [(0, 0, 1, 1), (0, 0, 0, 2), (0, 1, 2, 3), (1, 0, -1, 0), (1, 0, 3, 2), (2, 1, 0, 0)]
    return jo.estimate(jo.count(logged([(*step, "") for step in steps], 4, 2)), 0.8)


# With the `dtype` fixture, this leaves the float64 run of a costly test to `make statistics`.
float64_is_slow = pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)], indirect=True
)
