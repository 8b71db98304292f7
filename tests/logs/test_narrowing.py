"""Logs in which each state numbers its own actions."""

import collections

import numpy as np
import pytest

import jaxoff as jo
from jaxoff.logs import narrowing
from jaxoff.logs.labelled import OTHERS, action_label, labelled_policy
from jaxoff.logs.side_information import read_inputs


def table(seed, rows=3000, states=2000, actions=900, hub=0.0):
    random = np.random.default_rng(seed)
    state = random.integers(states, size=rows) * (random.random(rows) >= hub)
    action = random.integers(actions, size=rows)
    return {
        "episode": np.arange(rows) // 5,
        "state": state,
        "action": action,
        "reward": state + action / 1000,
    }


@pytest.mark.parametrize(("seed", "hub"), [(0, 0), (1, 0.03), (2, 0.5)])
def test_slots_keep_every_step_and_every_policy(seed, hub):
    rows = table(seed, hub=hub)
    policy = {s: {s % 7: 0.25, 500 + s % 3: 0.75} for s in range(2000)}
    log, [read], *_ = read_inputs(rows, [policy], None, None, narrow=True, ends="truncated")
    assert log.counts.visits.size < 2**19
    assert labelled_policy(log.states, log.actions, read.probabilities, log.slots) == policy
    assert all(len(set(x[x >= 0])) == (x >= 0).sum() for x in log.slots)
    assert (log.counts.visits == 0).any(axis=1).all()
    found = labelled_policy(log.states, log.actions, 1.0 * log.counts.visits, log.slots)
    steps = collections.Counter(zip(rows["state"].tolist(), rows["action"].tolist(), strict=True))
    pairs = narrowing.unmerged(1.0 * log.counts.visits, log)
    assert {(s, a): n for s, x in pairs.items() for a, n in x.items()} == steps
    merged = found[0].pop(OTHERS, 0)
    assert all(steps.pop((s, a)) == n for s, x in found.items() for a, n in x.items())
    assert (sum(steps.values()), bool(merged)) == (merged, hub == 0.5)
    assert not any(s or a in policy[0] for s, a in steps)


def test_given_rewards_find_their_slots():
    rows = table(0)
    listed = collections.defaultdict(lambda: {3: 0.5})
    for s, a in zip(rows["state"].tolist(), rows["action"].tolist(), strict=True):
        listed[s] |= {a: s - a, 3: s - 3}
    for reward in listed, lambda x: x["state"] - x["action"]:
        inputs = read_inputs(rows, [lambda x: 3], reward, None, narrow=True, ends="truncated")
        log, [policy] = inputs.log, inputs.policies
        assert log.episodes.reward.tolist() == list(rows["state"] - rows["action"])
        assert inputs.reward[policy.state, policy.action].tolist() == [s - 3 for s in log.states]
        assert action_label(log.actions, log.slots, 5, policy.action[5]) == 3


def test_a_model_far_larger_than_its_log_is_refused():
    rows = table(0, 20_000, 10_000, 4000, hub=0.3)
    with pytest.raises(ValueError, match="limit for a log of this size is 2,000,000"):
        read_inputs(rows, [], lambda x: 0, None, narrow=True, ends="truncated")
    log = jo.logs.read(rows, ends="truncated")
    with pytest.raises(ValueError, match="limit is 10,000,000"):
        jo.logs.read_policies(
            log, [jo.logs.always(dict.fromkeys(log.actions, 1 / len(log.actions)))]
        )


def test_an_array_over_slots_can_be_widened():
    slots = np.array([[2, 0], [1, -1]])
    assert narrowing.widened(np.array([[1, 2], [3, 4]]), slots, 3).tolist() == [
        [2, 0, 1],
        [0, 3, 0],
    ]
