"""Long chains, with their states numbered at random, beside SciPy's sparse direct solve."""

import functools

import jax
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spsolve

import jaxoff as jo
from experiments.benchmarks.timing import Row, compare, seconds

# The chance that a step goes the way that its action points, the discount, and whether ends join.
FAMILIES = {
    "line": (1.0, 1.0, False),
    "ring": (1.0, 0.99999, True),
    "walk with drift": (0.9, 1.0, False),
    "discounted walk with drift": (0.9, 0.9999, False),
    "symmetric walk": (0.5, 1.0, False),
}


def model(size, success, discount, ring, shuffled=True):
    """Action 1 points up and action 0 down. The top pays 1, and the bottom a thousandth.

    Unless the ends are joined, leaving by either terminates.
    """
    state, action, slip = (x.ravel() for x in np.indices((size, 2, 2)))
    goal = state + np.where(action != slip, 1, -1)
    name = np.random.default_rng(0).permutation(size) if shuffled else np.arange(size)
    return jo.MDP.from_edges(
        name[state], action, name[goal % size], np.where(slip, 1 - success, success),
        (goal == size) + 1e-3 * (goal < 0) * (not ring) - ring * (goal < 0), discount,
        name[size // 2], (goal % size != goal) & (not ring),
    )  # fmt: skip


def _system(mdp):
    """Return the Bellman system of always taking action 1, ready for SciPy."""
    layout, size = mdp.layout, mdp.num_states
    used = (layout.cell_pair % 2 == 1) & ~layout.terminated & (mdp.probability > 0)
    index = layout.cell_pair[used] // 2, layout.next_state[used]
    flow = scipy.sparse.csc_array((mdp.probability[used], index), (size, size))
    return scipy.sparse.eye_array(size, format="csc") - mdp.discount * flow, mdp.reward[:, 1]


def rows():
    for size in (20_000, 200_000):
        for name, family in FAMILIES.items():
            for shuffled in (False, True):
                mdp, up = model(size, *family, shuffled), np.ones(size, int)
                label = f"{name}, {size:,} states{', shuffled' * shuffled}"
                with jax.enable_x64():
                    peer = functools.partial(spsolve, *_system(mdp))
                    ours = functools.partial(jo.value, jax.device_put(mdp), up)
                    row = compare(f"`value`, {label}", ours, "spsolve", peer, repeats=3)
                    np.testing.assert_allclose(ours(), mdp.initial @ peer(), rtol=1e-6)
                yield row
            with jax.enable_x64():
                times = [seconds(functools.partial(_control, mdp)) for _ in range(2)]
            yield Row(f"`solve`, {label}", *times)


def _control(mdp):
    assert jo.solve(mdp).converged
