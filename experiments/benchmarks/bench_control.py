"""Optimal control to 1e-6 beside QuantEcon's modified policy iteration, and mdpsolver."""

import importlib.util
import time

import jax
import numpy as np
import scipy.sparse

import jaxoff as jo
from experiments.benchmarks.timing import Row, compare, seconds

TOLERANCE = 1e-6


def transition_table(mdp):
    """Return the [S * A, S] transitions, with terminal states looping in place."""
    layout, (states, actions) = mdp.layout, mdp.available.shape
    idle = np.flatnonzero(~mdp.available)
    index = np.append(layout.cell_pair, idle), np.append(layout.next_state, idle // actions)
    weights = np.append(mdp.probability, np.ones(len(idle)))
    table = scipy.sparse.csr_matrix((weights, index), (states * actions, states))
    table.eliminate_zeros()
    return table


def _quantecon(mdp, exact):
    """Return its quickest setting that is accurate. Its values are within epsilon / 2."""
    from quantecon.markov import DiscreteDP

    pairs = np.indices(mdp.available.shape).reshape(2, -1)
    problem = DiscreteDP(mdp.reward.ravel(), transition_table(mdp), float(mdp.discount), *pairs)

    def runner(k):
        return lambda: (
            problem.modified_policy_iteration(epsilon=2 * TOLERANCE, max_iter=9999, k=k).v
        )

    assert np.abs(runner(20)() - exact).max() <= TOLERANCE
    k = min((3, 5, 10, 20, 40, 80), key=lambda k: seconds(runner(k)))
    assert np.abs(runner(k)() - exact).max() <= TOLERANCE
    return f"QuantEcon, k = {k}", runner(k)


def _mdpsolver(mdp, exact):
    """Time the solve alone, on a fresh model each time because it keeps its last values."""
    import mdpsolver

    table, actions, times = transition_table(mdp).tolil(), mdp.num_actions, []
    nested = [x.reshape(-1, actions).tolist() for x in (table.data, table.rows)]
    for _ in range(2):
        model = mdpsolver.model()
        lists = {
            "rewards": mdp.reward.tolist(),
            "tranMatProbs": nested[0],
            "tranMatColumns": nested[1],
        }
        model.mdp(discount=float(mdp.discount), **lists)
        start = time.perf_counter()
        model.solve(tolerance=TOLERANCE)
        times.append(time.perf_counter() - start)
    return min(times), np.abs(np.array(model.getValueVector()) - exact).max()


def rows():
    models = {
        "random, 100,000 states, 4 actions, 8 successors": jo.envs.garnet(
            1, 10**5, 4, 8, discount=0.99
        ),
        "300x300 slippery grid": jo.envs.gridworld(300, discount=0.99),
    }
    for name, mdp in models.items():
        with jax.enable_x64():
            held = jax.device_put(mdp)

            def ours(held=held):
                return jo.solve(held, tolerance=TOLERANCE)

            first, exact = seconds(ours), np.asarray(jo.solve(held, tolerance=1e-9).values)
            assert ours().converged
            assert np.abs(ours().values - exact).max() <= TOLERANCE
            peer = _quantecon(mdp, exact) if importlib.util.find_spec("quantecon") else ()
            row = compare(f"`solve` to 1e-6, {name}", ours, *peer, repeats=3)._replace(first=first)
        yield row
        if importlib.util.find_spec("mdpsolver"):
            taken, error = _mdpsolver(mdp, exact)
            yield Row(row.job, first, row.ours, f"mdpsolver, error {error:.0e}", taken)
