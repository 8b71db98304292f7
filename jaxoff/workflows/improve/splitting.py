"""Shuffles a log's episodes or clusters in a way that its row order cannot change."""

import numpy as np
from jaxtyping import Int

from jaxoff.data.digests import fingerprint
from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.decisions.holdout import roles


def split(episodes: Episodes, seed: int) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """Return each episode's role, and the place of its cluster in a shuffle.

    The shuffle follows the seed and the log's content.
    """
    unit, (order, digest) = cluster_of(episodes), fingerprint(episodes)
    place = np.empty(len(order), np.int32)
    place[order] = np.random.default_rng([seed, *digest.tolist()]).permutation(len(order))
    return roles(len(order))[place][unit], place[unit]
