"""1,000 bootstrap resamples of 17,000 ICU-Sepsis episodes, beside a NumPy and SciPy loop."""

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxoff as jo
from experiments.benchmarks.timing import compare
from jaxoff.intervals import resamples
from jaxoff.intervals.problem import Settings
from jaxoff.workflows.shared.assessment import assess
from jaxoff.workflows.shared.options import Options

RESAMPLES = 1000


def scipy_bootstrap(episodes, policy, weights):
    """Return the value under each set of weights. Unseen pairs take their state's row."""
    states, actions = policy.shape
    pair = episodes.state.astype(np.int64) * actions + episodes.action
    keys, cell = np.unique(pair * states + episodes.next_state, return_inverse=True)
    tallies = scipy.sparse.csr_matrix((np.ones(len(cell)), (cell, episodes.episode)))
    paid = np.bincount(cell, episodes.reward) / np.bincount(cell)
    goes_on = np.bincount(cell, episodes.terminated) == 0
    cell_pair, successor = np.divmod(keys, states)
    cell_state = cell_pair // actions
    unseen = (policy * (np.bincount(pair, minlength=policy.size) == 0).reshape(policy.shape)).sum(1)
    links, link = np.unique(cell_state * states + successor, return_inverse=True)
    matrix = scipy.sparse.csr_matrix((np.ones(len(links)), np.divmod(links, states)), (states,) * 2)
    system = scipy.sparse.linalg.LinearOperator(matrix.shape, lambda v: v - matrix @ v, dtype=float)
    chosen, borrowed = policy.ravel()[cell_pair], unseen[cell_state]
    values, results = None, []
    for weight in weights:
        count = tallies @ weight
        totals = (np.bincount(index, count)[index] for index in (cell_pair, cell_state))
        flow = count * (chosen / next(totals) + borrowed / next(totals))
        matrix.data[:] = np.bincount(link, flow * goes_on)
        reward = np.bincount(cell_state, flow * paid, states)
        values, failed = scipy.sparse.linalg.bicgstab(system, reward, values, rtol=1e-12)
        assert not failed
        results.append(weight @ values[episodes.initial_state] / weight.sum())
    return results


def check_accuracy(episodes, policy):
    """On the same weights, both must find the same values."""
    with jax.enable_x64():
        log, options = jo.logs.read(episodes), Options(1, 0.95, None, None, bootstrap=32)
        ours = assess(log, {"expert": policy}, Settings(1), options).analysis.resamples[0]
        table = resamples.weights(jax.random.key(0), np.arange(32), episodes.num_episodes + 1)
    theirs = scipy_bootstrap(episodes, policy, np.asarray(table, float)[1:].T)
    np.testing.assert_allclose(ours, theirs, rtol=1e-11)


def rows():
    expert = jo.envs.icu_sepsis_expert()
    with jax.enable_x64():
        sampled = jo.sample_episodes(jax.random.key(0), jo.envs.icu_sepsis(), expert, 17_000)
    episodes, last = jax.tree.map(np.asarray, sampled), {}

    def ours():
        last["ours"] = jo.evaluate(episodes, expert, discount=1, bootstrap=RESAMPLES).stderr

    def theirs():
        random = np.random.default_rng(0)
        weights = (random.standard_exponential(episodes.num_episodes) for _ in range(RESAMPLES))
        last["theirs"] = np.std(scipy_bootstrap(episodes, expert, weights))

    job = "`evaluate` with 1,000 bootstrap resamples of 17,000 ICU-Sepsis episodes"
    yield compare(job, ours, "NumPy and SciPy loop", theirs, repeats=3)
    check_accuracy(episodes, expert)
    # jaxoff adds the variance of pairs that one episode alone shows, which resampling cannot see.
    assert 0.9 < last["ours"] / last["theirs"] < 2, last
