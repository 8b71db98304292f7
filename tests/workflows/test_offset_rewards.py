"""A large constant in every reward changes no spread, and nothing that rests on one."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.data.tally import count_cells, recount

OFFSET = -1e9
# Each kind's steps and discount. In all of them the offset shifts every return alike.
KINDS = {"one step": (1, 1), "final score": (3, 1), "never ending": (3, 0.9)}


def table(steps, offset=0.0):
    random, size = np.random.default_rng(0), 2000 * steps
    state, action = random.integers(2, size=(2, size))
    # These rewards survive the offset without rounding.
    reward = np.round(1024 * random.normal(0.3 * action + state)) / 1024 + offset
    return {"episode": np.arange(size) // steps, "state": state, "action": action, "reward": reward}


def both_logs(kind):
    """Return a log without and with the offset, a policy and the discount."""
    (steps, discount), logs = KINDS[kind], []
    step = np.arange(2000 * steps) % steps
    for offset in (0, OFFSET):
        columns = table(steps, offset * ((step == steps - 1) | (discount < 1)))
        columns["state"] = columns["state"] + 2 * step * (discount == 1)
        logs.append(jo.logs.read(columns, ends="terminated" if discount == 1 else "truncated"))
    return logs, dict.fromkeys(logs[0].states, 1), discount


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


@pytest.mark.parametrize("kind", KINDS)
def test_the_standard_error_and_the_plan_are_as_without_the_offset(kind):
    logs, policy, discount = both_logs(kind)
    first, second = (jo.evaluate(x, policy, discount=discount) for x in logs)
    assert second.stderr == pytest.approx(first.stderr, rel=1e-3)
    assert second.gain.stderr == pytest.approx(first.gain.stderr, rel=1e-3)
    first, second = (jo.plan(x, policy, discount=discount, width=0.04) for x in logs)
    assert second.episodes == pytest.approx(first.episodes, rel=1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_improve_finds_the_gain_under_the_offset(kind):
    logs, _, discount = both_logs(kind)
    first, second = (jo.improve(x, discount=discount) for x in logs)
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
