"""Shallow decision trees, which state a policy or a region in a few readable conditions."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_LEAST_SHARE = 0.01  # A leaf has this share of the rows.


class Leaf(NamedTuple):
    """The option that is chosen where each (question, answer) on a path holds."""

    path: tuple[tuple[int, bool], ...]
    option: int

    def holds(self, answers: Bool[np.ndarray, "T Q"]) -> Bool[np.ndarray, " T"]:
        """Mark the rows that end here."""
        found = np.ones(len(answers), bool)
        for question, answer in self.path:
            found &= answers[:, question] == answer
        return found


def grow(
    answers: Bool[np.ndarray, "T Q"],
    gains: Float[np.ndarray, "T O"],
    depth: int,
    least: float = _LEAST_SHARE,
) -> list[Leaf]:
    """Choose one option for each leaf, so that the rows' gains have a large sum.

    A node tries two questions: the one that gains most at once, and the one that separates the
    gains best, which may pay only further down. A split must add the share `least` of what is
    at stake. Of equal options, the first is chosen.
    """
    gains = gains - gains.mean(axis=1, keepdims=True)
    price = least * (gains.max(axis=1).sum() - gains.sum(axis=0).min()) / 2
    fewest = max(_LEAST_SHARE * len(gains), 1)

    def best(rows: np.ndarray, path: tuple, depth: int) -> tuple[float, list[Leaf]]:
        totals = gains[rows].sum(axis=0)
        found = totals.max(), [Leaf(path, int(totals.argmax()))]
        for question in _candidates(answers[rows], gains[rows], fewest) if depth else ():
            yes, no = (
                best(rows[answers[rows, question] == x], (*path, (question, x)), depth - 1)
                for x in (True, False)
            )
            if yes[0] + no[0] - price > found[0]:
                found = yes[0] + no[0] - price, yes[1] + no[1]
        return found

    return best(np.arange(len(gains)), (), depth)[1]


def _candidates(
    answers: Bool[np.ndarray, "T Q"], gains: Float[np.ndarray, "T O"], fewest: float
) -> set[int]:
    columns = np.column_stack([np.ones(len(gains)), gains]).astype(np.float32)
    yes = answers.T.astype(np.float32) @ columns
    sides = np.stack([yes, columns.sum(axis=0)[None] - yes]).astype(np.float64)
    sizes, totals = sides[..., :1], sides[..., 1:]
    if not (allowed := (sizes >= fewest).all(axis=(0, 2))).any():
        return set()
    scores = totals.max(axis=2).sum(axis=0), (totals**2 / np.maximum(sizes, 1)).sum(axis=(0, 2))
    return {int(np.where(allowed, x, -np.inf).argmax()) for x in scores}
