"""The average reward, against limits of matrix powers and closed forms."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxoff as jo
from tests.helpers import (
    assert_lowers_for_cuda,
    float64_is_slow,
    random_tables,
    thin_estimate,
    uniform,
)


def exact(flow, reward, start):
    """The lazy chain has the same Cesaro limit, and its powers converge."""
    size = len(flow)
    limit = np.block([[flow, 1 - flow.sum(1, keepdims=True)], [np.zeros(size), 1]])
    limit = (np.where(limit > 1e-12, limit, 0) + np.eye(size + 1)) / 2
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    limit = limit[:size, :size]
    bias = np.linalg.solve(np.eye(size) - flow + limit, reward - limit @ reward)
    return limit @ reward, bias, start @ limit


def assert_matches(mdp, policy, expected, tolerance):
    run = jo.long_run(mdp, policy)
    for found, wanted in zip((run.gain, run.bias, run.stationary), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=tolerance * max(1, np.abs(wanted).max()))
    average = jo.average_reward(mdp, policy)
    assert average == pytest.approx(float(mdp.initial @ expected[0]), abs=tolerance)


@float64_is_slow
def test_chains_of_every_structure(dtype):
    """Rows with one or two successors make cycles, several classes and transient states."""
    several = 0
    for seed in range(40):
        transition, reward, start, _ = random_tables(seed, 8, 2, density=0.04)
        ends, actions = np.arange(8) == seed % 24, np.random.default_rng(seed).integers(2, size=8)
        mdp = jo.MDP.from_dense(transition, reward, 0.5, start, ends, width=8)
        flow, paid = transition[range(8), actions], reward[range(8), actions]
        expected = exact(flow * ~ends * ~ends[:, None], paid * ~ends, start)
        assert_matches(mdp, actions, expected, 2000 * float(np.finfo(dtype).eps))
        several += np.ptp(expected[0]) > 1e-6
    assert several >= 10


@pytest.mark.slow
def test_a_chain_too_slow_for_the_dtype_is_refused():
    leak = np.array([[[1 - 1e-9, 1e-9]], [[3e-9, 1 - 3e-9]]])
    mdp = jo.MDP.from_dense(leak, [[0], [1]], 1)
    with pytest.raises(ValueError, match=r"mixes too slowly.*enable x64"):
        jo.average_reward(mdp, [0, 0])
    with jax.enable_x64():
        assert jo.average_reward(mdp, [0, 0]) == pytest.approx(0.25, abs=1e-6)


@pytest.mark.slow
def test_shared_mass(x64):
    mdp = thin_estimate()
    flow = np.asarray(mdp.to_dense()).mean(axis=1)
    expected = exact(flow, np.asarray(mdp.reward).mean(axis=1), np.asarray(mdp.initial))
    assert_matches(mdp, uniform(mdp), expected, 1e-12)


@pytest.mark.slow
def test_derivatives_and_batches(x64):
    transition, reward, start, policy = random_tables(1, 4, 2, density=0.9)
    mdp = jo.MDP.from_dense(transition, reward, 0.5, start)

    def outputs(logits):
        run = jo.long_run(mdp, jax.nn.softmax(logits))
        return run.gain[0] + run.bias[1] + run.stationary[2]

    check_grads(jax.jit(outputs), (policy,), order=2, modes=["rev"])
    found = jax.jit(jax.vmap(lambda x: jo.average_reward(mdp, x)))(np.stack([policy, 2 * policy]))
    gain = exact(np.einsum("sa,saq->sq", policy, transition), (policy * reward).sum(1), start)[0]
    np.testing.assert_allclose(found, [gain[0], np.nan])
    assert_lowers_for_cuda(outputs, policy)

    # A detour with a chance e, to a state that pays 5 and returns, gains (1 + 4 e) / (1 + e).
    detour = jo.MDP.from_dense([[[1, 0], [0, 1]], [[1, 0], [1, 0]]], [[1, 0], [5, 5]], 1)
    slopes = jax.grad(jo.average_reward, 1)(detour, np.array([[1.0, 0], [1, 0]]))
    assert slopes[0, 1] - slopes[0, 0] == pytest.approx(3)


@pytest.mark.slow
def test_long_chains(dtype):
    """Each has 3,000 states numbered at random, which leaves the search and solve to the host."""
    size, random = 3000, np.random.default_rng(0)
    name, reward, line = random.permutation(size), random.random(size), np.arange(size)

    def model(*moves):
        ahead, chance = (
            np.concatenate([x for x, _ in moves]),
            np.repeat([p for _, p in moves], size),
        )
        state = np.tile(line, 2)
        return jo.MDP.from_edges(
            name[state], 0 * state, name[ahead], chance, reward[state], 1, name[0], width=2
        )

    half, queue = size // 2, 0.25 ** line[::-1]
    rings = (line + 1) % half + half * (line >= half)
    cases = [
        (model((rings, 0.5), (rings, 0.5)), (line < half) / half),
        (
            model((np.minimum(line + 1, size - 1), 0.8), (np.maximum(line - 1, 0), 0.2)),
            0.75 * queue,
        ),
        (model(*[(random.permutation(size), 0.5) for _ in range(2)]), np.full(size, 1 / size)),
    ]
    for mdp, law in cases:
        run, tolerance = jo.long_run(mdp, 0 * line), 1e4 * float(np.finfo(dtype).eps)
        assert np.abs(run.stationary[name] - law).sum() < tolerance
        assert run.gain[name[0]] == pytest.approx(law @ reward, abs=tolerance)
        onward = (mdp.probability * np.asarray(run.bias)[mdp.layout.next_state]).sum(1)
        np.testing.assert_allclose(run.gain + run.bias, mdp.reward[:, 0] + onward, atol=tolerance)
