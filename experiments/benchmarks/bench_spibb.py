"""SPIBB's random-MDP benchmark on 10,000 new models, beside two NumPy loops on one core.

One loop takes every shortcut that jaxoff takes. The other finds the goal and the baseline as the
paper does, a turn at a time. Each runs on fewer models, and its time is scaled up.
"""

import numpy as np

from experiments.benchmarks import baseline_spibb
from experiments.benchmarks.timing import Row, seconds
from experiments.standard import spibb

METHODS = dict(list(spibb.METHODS.items())[:3])
PEERS = {"NumPy with the same shortcuts": (True, 500), "NumPy, as published": (False, 100)}


def rows():
    found = {}

    def ours(size):
        found["ours"] = spibb.study(size, METHODS).performances

    def theirs(shortcuts, size):
        found["theirs"] = baseline_spibb.run(0, size, spibb.EPISODES, shortcuts)

    # The first call is a small one, which compiles the same code.
    first = seconds(lambda: ours(256))
    time = seconds(lambda: ours(spibb.MODELS))
    job = f"SPIBB's benchmark, {spibb.MODELS:,} models, 8 sizes, 3 methods"
    for name, (shortcuts, size) in PEERS.items():
        peer = seconds(lambda: theirs(shortcuts, size)) * spibb.MODELS / size  # noqa: B023
        gap = found["ours"].mean(axis=-1) - found["theirs"].mean(axis=-1)
        error = found["ours"].std(axis=-1) * np.sqrt(1 / size + 1 / spibb.MODELS)
        assert (np.abs(gap) < 4.5 * error).all(), "the two disagree"
        yield Row(job, first, time, f"{name}, scaled from {size} models", peer)
