"""Counting under `jit`, merging, and a running model inside `scan`."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff as jo
from tests.helpers import assert_lowers_for_cuda, logged

S, A = 5, 2
count_rollout = functools.partial(
    jo.logs.count_rollout, num_states=S, num_actions=A, autoreset="same_step"
)


def by_outcome(counts):
    """Return each nonempty bin's tally, keyed by what it stands for."""
    counts = jax.tree.map(np.asarray, counts)
    layout, found = counts.layout, {}
    keys = {"cells": (layout.cell_pair, layout.next_state, layout.terminated)}
    for kind in ("cells", "stopped", "censored"):
        tally = getattr(counts, kind)
        for at in zip(*np.nonzero(tally.count), strict=True):
            key = kind, *([x[at] for x in keys[kind]] if kind in keys else at)
            assert key not in found
            count, total, spread, *extremes = (x[at] for x in jax.tree.leaves(tally))
            # Rewards are quarters, so this is a whole number but for rounding.
            found[key] = [count, total, round(16 * count * float(spread), 2), *extremes]
    return found, counts.starts.tolist()


def random_steps(seed, size=60, states=S):
    random = np.random.default_rng(seed)
    columns = [random.integers(n, size=size) for n in (3, A, 8, 4)]
    columns[2:] = columns[2] / 4 - 1, columns[3] - 1
    steps = list(zip(*columns, random.choice(["", "", "terminated", "stopped"], size), strict=True))
    return steps, logged(steps, states, A)


def expected(steps, states=S):
    rewards, starts = collections.defaultdict(list), np.zeros(states, int)
    for s, a, r, n, kind in steps:
        key = "cells", s * A + a, s if n < 0 else n, kind == "terminated"
        if kind == "stopped" or (n < 0 and not kind):
            key = kind or "censored", s, a
        rewards[key].append(r)
        starts[s] += 1
    tally = {
        k: [len(r), sum(r), 16 * (len(r) * np.dot(r, r) - sum(r) ** 2), min(r), max(r)]
        for k, r in rewards.items()
    }
    return tally, starts.tolist()


@pytest.mark.parametrize(
    ("states", "capacity"), [(S, 40), (S, 100), (400, None)], ids=["table", "full", "sorted"]
)
def test_counts_and_merges_match_enumeration(states, capacity):
    (first, a), (second, b) = (random_steps(seed, states=states) for seed in range(2))
    count = functools.partial(jo.count, capacity=capacity)
    merge, count_jit = functools.partial(jo.merge, capacity=capacity), jax.jit(count)
    assert by_outcome(count(a)) == by_outcome(count_jit(a)) == expected(first, states)
    for merged in (merge(count(a), jo.count(b)), jax.jit(merge)(count_jit(a), jo.count(b))):
        assert merged.valid
        assert by_outcome(merged) == expected(first + second, states)


def test_a_capacity_is_exact_and_overflow_is_flagged():
    steps, episodes = random_steps(0)
    counts, needed = jo.count(episodes), sum(key[0] == "cells" for key in expected(steps)[0])
    with pytest.raises(ValueError, match=f"{needed} different outcomes"):
        jo.merge(counts, counts, capacity=needed - 1)
    enough, short = jax.jit(lambda x: [jo.merge(x, capacity=needed - i) for i in (0, 1)])(counts)
    assert (enough.valid, short.valid) == (True, False)
    assert by_outcome(enough) == expected(steps)
    with pytest.raises(ValueError, match="invalid"):
        jo.merge(counts, short)


def test_large_counts_stay_exact_or_are_flagged():
    one = jo.count(logged([(0, 0, 1.0, 1, "")], S, A))

    def times(n):
        return dataclasses.replace(one, cells=jax.tree.map(lambda x: x * n, one.cells))

    merge = jax.jit(jo.merge)
    assert merge(times(2**24), one).visits[0, 0] == 2**24 + 1
    assert not merge(times(2**30), times(2**30)).valid
    narrow = jax.tree.map(jnp.asarray, times(2**30))
    assert jo.merge(*[narrow] * 8).visits[0, 0] == 2**33


def test_a_million_float32_rewards_add_up():
    zero, end = np.zeros((1000, 1000), np.int32), np.ones((1000, 1000), bool)
    counts = jax.jit(count_rollout)(zero, zero, zero + np.float32(0.1), end, end)
    assert counts.cells.sum.sum() == pytest.approx(1e5, rel=2e-4)
    assert counts.cells.spread.sum() == pytest.approx(0, abs=1e-3)
    reward = np.float32(0.1) + np.float32(0.6) * (np.arange(1000, dtype=np.float32) % 2) + zero
    counts = jax.jit(count_rollout)(zero, zero, reward.astype(np.float32), end, end)
    assert counts.cells.spread.sum() == pytest.approx(9e4, rel=3e-4)


def test_merge_refuses_what_does_not_belong_together():
    counts = jo.logs.empty_counts(S, A)
    with pytest.raises(ValueError, match="numbers of states"):
        jo.merge(counts, jo.logs.empty_counts(S + 1, A))
    with pytest.raises(TypeError, match="got list"):
        jo.merge([counts, counts])
    with pytest.raises(ValueError, match="smaller capacity"):
        jo.logs.empty_counts(10**5, 4)


def rollout(seed, dtype, rows=24, environments=3):
    random, shape = np.random.default_rng(seed), (rows, environments)
    state, final = random.integers(3, size=(rows + 1, environments)), random.integers(4, size=shape)
    reward = (random.integers(8, size=shape) / 4).astype(dtype)
    return state, random.integers(A, size=shape), reward, *(random.random((2, *shape)) < 0.2), final


@pytest.mark.parametrize("capacity", [None, 48])
def test_a_scan_over_batches_counts_the_whole_run(dtype, capacity):
    state, action, reward, terminated, truncated, final = rollout(0, dtype)
    ended, steps = terminated | truncated, []
    for t, b in np.ndindex(action.shape):
        following = final[t, b] if ended[t, b] else state[t + 1, b]
        kind = "terminated" * int(terminated[t, b])
        steps.append((state[t, b], action[t, b], reward[t, b], following, kind))
    starts = np.bincount(np.append(state[0], state[1:-1][ended[:-1]]), minlength=S)

    def add(carry, batch):
        (total, fresh), (*columns, final, last) = carry, batch
        new = count_rollout(*columns, final_state=final, last_state=last, fresh=fresh)
        return (jo.merge(total, new, capacity=capacity), columns[3][-1] | columns[4][-1]), None

    def run(batches):
        empty = jo.logs.empty_counts(S, A, capacity=capacity)
        return jax.lax.scan(add, (empty, jnp.ones(3, bool)), batches)[0][0]

    columns = state[:-1], action, reward, terminated, truncated, final
    batches = *(x.reshape(4, 6, 3) for x in columns), state[6::6]
    total = jax.jit(run)(batches)
    assert (total.valid, total.cells.sum.dtype) == (True, dtype)
    assert by_outcome(total) == (expected(steps)[0], starts.tolist())
    assert_lowers_for_cuda(run, batches)


def test_vmap_flags_only_the_bad_rollout():
    state, *columns, _ = rollout(1, np.float32)
    states = np.stack([state[:-1]] * 3)
    states[1, 2, 0], states[2, 2, 0] = -1, S
    batch = jax.jit(jax.vmap(lambda x: jo.merge(*[count_rollout(x, *columns)] * 2)))(states)
    assert batch.valid.tolist() == [True, False, False]
    single = count_rollout(states[0], *columns)
    assert by_outcome(jax.tree.map(lambda x: x[0], batch)) == by_outcome(jo.merge(single, single))
    with pytest.raises(ValueError, match=r"state\[2, 0\] is -1"):
        count_rollout(states[1], *columns)


def test_reward_sums_have_a_gradient():
    state, action, reward, *flags, _ = rollout(1, np.float32)

    def squares(reward):
        counts = count_rollout(state[:-1], action, reward, *flags)
        counts = jo.merge(counts, counts)
        return sum((x.spread + x.sum * x.mean).sum() for x in (counts.cells, counts.censored)) / 2

    np.testing.assert_allclose(jax.jit(jax.grad(squares))(reward), 2 * reward, atol=2e-6)
