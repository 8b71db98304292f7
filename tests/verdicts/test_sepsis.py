"""ICU-Sepsis as its clinicians log it: thin, with thousands of rare pairs."""

import jax
import numpy as np
import pytest

import jaxoff as jo

pytest.importorskip("icu_sepsis")
pytestmark = pytest.mark.slow


def test_a_loop_in_one_fold_leaves_the_doubly_robust_estimate_its_model(x64):
    mdp, expert = jo.envs.icu_sepsis(), jo.envs.icu_sepsis_expert()
    episodes = jo.sample_episodes(jax.random.key(1), mdp, expert, 17_000)
    target = np.asarray(expert).argmax(axis=1)
    found = jo.evaluate(jax.tree.map(np.asarray, episodes), target, 1).importance
    plain, robust = found["per_decision"], found["doubly_robust"]
    assert abs(robust.value - plain.value) > 1e-3
    assert robust.interval[0] <= jo.value(mdp, target) <= robust.interval[1]
    assert robust.stderr < plain.stderr
