"""The interval for the average reward, against a closed form and by its coverage."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxoff as jo
from experiments import long_run
from tests.helpers import logged


def path(states, actions, rewards):
    steps = [(*x, "") for x in zip(states[:-1], actions, rewards, states[1:], strict=True)]
    ends, first = np.array([0, len(steps)]), np.array(states[:1])
    return dataclasses.replace(logged(steps, 2, 2), boundaries=ends, initial_state=first)


def test_the_error_of_a_sticky_chain_has_a_closed_form():
    """With a chance f of flipping, the mean state has variance (1 - f) / (4 f n)."""
    states = np.cumsum(np.random.default_rng(0).random(100_001) < 0.05) % 2
    episodes = path(states, [0] * 100_000, states[:-1])
    result = jo.intervals.average_reward(episodes, [0, 0])
    assert result.value == pytest.approx(states.mean(), abs=2e-4)
    assert result.stderr == pytest.approx(np.sqrt(0.95 / 0.2 / 100_000), rel=0.03)
    assert result.upper - result.lower == pytest.approx(3.92 * result.stderr, rel=0.02)

    never = jo.intervals.average_reward(episodes, [1, 1], reward_range=(-1, 2))
    assert (never.lower, never.upper) == (-1, 2)
    assert never.unseen_probability == pytest.approx(1)


def test_refusals():
    with pytest.raises(ValueError, match="step 0 terminates"):
        jo.intervals.average_reward(logged([(0, 0, 1, 0, "terminated")], 1, 1), [0])
    with pytest.raises(ValueError, match=r"reward of 3\.0 is outside"):
        jo.intervals.average_reward(path([0, 1], [0], [3]), [0, 0], reward_range=(0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("index", [1, 4])
def test_coverage(index):
    with jax.enable_x64():
        coverage, width = long_run.measure(*list(long_run.problems())[index][1:], 5000, 600, seed=1)
    assert 0.925 < coverage < 0.985
    assert width < 1.25
