"""The walk alone, through a user's own `jit(vmap(sample_counts))`, in steps a second."""

import jax
import numpy as np

import jaxoff as jo
from experiments.benchmarks.timing import compare


def rows():
    mdp, behavior = jo.envs.garnet(7), np.full((20, 4), 0.25)
    keys = jax.random.split(jax.random.key(0), 1000 if jax.default_backend() == "cpu" else 2**16)

    @jax.jit
    @jax.vmap
    def steps(key):
        return jo.sample_counts(key, mdp, behavior, 1000, sampler=jo.sampling.walk).visits.sum()

    with jax.enable_x64():
        row = compare(f"Walking {len(keys):,} datasets of 1e3 episodes", lambda: steps(keys))
        rate = int(steps(keys).sum()) / row.ours
    yield row._replace(job=f"{row.job} ({rate:.2g} steps a second)")
