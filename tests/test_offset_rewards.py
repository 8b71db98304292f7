"""A large constant in every reward changes no spread, and nothing that rests on one."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.data.tally import count_cells, recount

OFFSET, POLICY = -1e9, {0: 1, 1: 1}


def table(steps, offset=0.0, episodes=2000):
    random, size = np.random.default_rng(0), episodes * steps
    state, action = random.integers(2, size=(2, size))
    # These rewards survive the offset without rounding.
    reward = np.round(1024 * random.normal(0.3 * action + state)) / 1024 + offset
    return dict(episode=np.arange(size) // steps, state=state, action=action, reward=reward)


def layered(steps, offset=0.0):
    """Every episode takes the same number of steps, so the offset shifts all returns alike."""
    columns = table(steps, offset)
    columns["state"] = columns["state"] + 2 * (np.arange(len(columns["state"])) % steps)
    return jo.logs.read(columns, ends="terminated"), dict.fromkeys(range(2 * steps), 1)


@pytest.mark.parametrize("route", ["count", "traced", "merge", "recount"])
def test_every_way_of_tallying_keeps_the_variance(x64, route):
    columns = table(1, OFFSET) | {"state": np.zeros(2000, int), "action": np.zeros(2000, int)}
    log = jo.logs.read(columns, ends="terminated").episodes
    log = dataclasses.replace(log, stopped=np.arange(2000) % 2 == 0)
    counts, cell = count_cells(log)
    if route == "traced":
        counts = jax.jit(jo.count)(log)
    elif route != "count":
        group = np.digitize(log.reward - OFFSET, [-1, 1])
        weights = [group == x for x in range(3)] if route == "merge" else [group >= 0]
        counts = jo.merge(*(recount(log, counts.layout, cell, x) for x in weights))
    for tally, rows in [(counts.cells, ~log.stopped), (counts.stopped, log.stopped)]:
        assert tally.variance.sum() == pytest.approx(np.var(log.reward[rows] - OFFSET), rel=1e-6)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_standard_error_and_the_plan_are_as_without_the_offset(steps):
    (plain, policy), (shifted, _) = layered(steps), layered(steps, OFFSET)
    first, second = (jo.evaluate(x, policy, discount=1) for x in (plain, shifted))
    assert second.stderr == pytest.approx(first.stderr, rel=1e-3)
    assert second.gain.stderr == pytest.approx(first.gain.stderr, rel=1e-3)
    first, second = (jo.plan(x, policy, discount=1, width=0.04) for x in (plain, shifted))
    assert second.episodes == pytest.approx(first.episodes, rel=1e-2)


@pytest.mark.parametrize("steps", [1, 3])
def test_improve_finds_the_gain_under_the_offset(steps):
    first, second = (jo.improve(layered(steps, x)[0], discount=1) for x in (0, OFFSET))
    assert first.recommended
    assert second.recommended
    # The halves follow the rewards' bits, so the two results differ by chance.
    assert second.report.gain.stderr == pytest.approx(first.report.gain.stderr, rel=0.25)


def test_the_certificate_uses_the_variance_under_the_offset(x64):
    def slack(offset):
        """Return how far the end near the rewards lies from them; the other allows for 0."""
        columns = table(1) | {"state": np.zeros(2000, int)}
        columns["reward"] = np.clip(columns["reward"], -4, 4) + offset
        counts, limits = jo.logs.read(columns, ends="terminated").counts, (offset - 5, 0)
        lower, _ = jo.certificates.pairwise(counts, [1], 0, return_range=limits, initial=0)
        return columns["reward"][columns["action"] == 1].mean() - lower

    assert slack(OFFSET) == pytest.approx(slack(-10), rel=0.05)
