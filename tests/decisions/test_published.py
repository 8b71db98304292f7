"""The forms of SPIBB, against policy iteration with a linear program in each state."""

import jax
import numpy as np
import pytest
from scipy import optimize

import jaxoff as jo
from tests.helpers import dense_values, random_tables

TRANSITION, REWARD, _, BEHAVIOR = random_tables(3, 5, 4)
MODEL = jo.MDP.from_dense(TRANSITION, REWARD, 0.9)


def best_value(counts, limits):
    """`limits(s)` gives linprog's constraints on (policy, |policy - baseline|)."""
    model = jo.estimate(counts, 0.9, initial=0)
    tables, policy = (np.asarray(model.to_dense()), np.asarray(model.reward)), BEHAVIOR
    total = {"A_eq": [[1] * 4 + [0] * 4], "b_eq": [1]}
    for _ in range(6):
        q = tables[1] + 0.9 * tables[0] @ dense_values(*tables, 0.9, policy)
        found = [optimize.linprog([*-q[s], 0, 0, 0, 0], **total, **limits(s)) for s in range(5)]
        policy = np.array([x.x[:4] for x in found])
    return dense_values(*tables, 0.9, policy)[0]


@pytest.fixture
def counts(x64):
    counts = jo.sample_counts(jax.random.key(1), MODEL, BEHAVIOR, 5)
    assert not counts.visits.all()
    return counts


def test_thin_pairs_may_lose_probability_but_not_gain_it(counts):
    caps = np.where(np.asarray(counts.visits) >= 6, 1, BEHAVIOR)
    found = jo.decisions.baseline_bootstrapping(
        counts, 0.9, None, 0, threshold=6, behavior=BEHAVIOR, at_most=True
    )
    assert (found.policy <= caps + 1e-15).all()
    assert (found.policy < BEHAVIOR)[caps < 1].any()
    expected = best_value(counts, lambda s: {"bounds": [(0, x) for x in [*caps[s], *caps[s]]]})
    assert found.value == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("budget", [0, 0.3, 2, 100])
def test_soft_bootstrapping_spends_its_budget_best(counts, budget):
    visits, eye = np.asarray(counts.visits), np.eye(4)
    error = np.sqrt(2 * np.log(2 * 20 / 0.05) / np.maximum(visits, 1))

    def limits(s):
        rows = np.block([[eye, -eye], [-eye, -eye], [np.zeros((1, 4)), error[s, None]]])
        bounds = [(0, 1)] * 4 + [(0, int(n > 0)) for n in visits[s]]
        return {"A_ub": rows, "b_ub": [*BEHAVIOR[s], *-BEHAVIOR[s], budget], "bounds": bounds}

    found = jo.decisions.soft_baseline_bootstrapping(
        counts, 0.9, None, 0, budget=budget, behavior=BEHAVIOR
    )
    assert ((error * abs(found.policy - BEHAVIOR)).sum(axis=1) <= budget + 1e-12).all()
    assert found.value == pytest.approx(best_value(counts, limits), rel=1e-9)
