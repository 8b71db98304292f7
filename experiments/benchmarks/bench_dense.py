"""Batches of dense models beside `numpy.linalg.solve`, which is handed each system ready made.

Under `jit`, jaxoff starts from the tables, which it checks. A bare `vmap` starts from the models.
"""

import jax
import numpy as np

import jaxoff as jo
from experiments.benchmarks.timing import compare

DISCOUNT = 0.99


def _transitions(count, size, slow):
    random = np.random.default_rng(size)
    weights = random.random((count, size, size))
    if slow:
        weights *= np.exp(-2.0 * np.abs(np.subtract.outer(np.arange(size), np.arange(size))))
    return weights / weights.sum(-1, keepdims=True), random.random((count, size))


def _model(transition, reward):
    return jo.MDP.from_dense(transition[:, None], reward[:, None], DISCOUNT)


@jax.jit
@jax.vmap
def _values(transition, reward):
    return jo.state_values(_model(transition, reward), np.ones((len(reward), 1)))


def _rows(count, size, slow):
    transition, reward = _transitions(count, size, slow)
    system, held = np.eye(size) - DISCOUNT * transition, jax.device_put((transition, reward))
    models, policy = jax.jit(jax.vmap(_model))(*held), np.zeros(size, int)

    def theirs():
        return np.linalg.solve(system, reward[..., None])[..., 0]

    job = f"Values of {count:,} dense models of {size} states, {'slow' if slow else 'fast'} mixing"
    for name, ours in {
        "`jit(vmap)`": lambda: _values(*held),
        "`vmap`": lambda: jax.vmap(jo.state_values, (0, None))(models, policy),
    }.items():
        yield compare(f"{job}, {name}", ours, "`numpy.linalg.solve`", theirs)
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-11)


def rows():
    for shape in ((4096, 16), (4096, 64), (256, 256)):
        for slow in (False, True):
            with jax.enable_x64():
                measured = list(_rows(*shape, slow))
            yield from measured
