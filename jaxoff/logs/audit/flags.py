"""Checks that `terminated` and `truncated` have not changed places."""

import numpy as np

from jaxoff.logs.audit.spare import together
from jaxoff.logs.rows import RawRows
from jaxoff.runtime import run_heads

_SAMPLE, _TELLING, _SURE = 2**17, 20, 8


def check_flags(rows: RawRows, otherwise: str) -> None:
    """Refuse cuts that follow the outcome, if terminations, if any, follow only the step.

    `rows` are whole steps. `otherwise` tells the user how to read flags that are right.
    """
    if len(rows) > _SAMPLE:
        rows = rows.taken(np.arange(_SAMPLE))
    heads, terminated = run_heads(rows.first), rows.flag("terminated")
    whole = np.ones(len(rows), bool) if rows.joined is None else ~rows.joined[heads]
    step = np.arange(len(rows)) - heads
    limit = step[whole & terminated]
    if len(limit) and limit.min() < step[whole].max():
        return
    open_ended = whole & ~terminated
    cut, step = rows.flag("truncated")[open_ended], step[open_ended]
    if cut.sum() < _TELLING or rows.next_state is None:
        return
    # Whatever the step explains is no evidence: a limit may differ between episodes.
    chance = (np.bincount(step, cut) / np.maximum(np.bincount(step), 1))[step]
    following = rows.next_state.codes[open_ended]
    shown = (
        [following]
        if following[cut].min() >= 0
        else [rows.state.codes[open_ended], rows.action.codes[open_ended]]
    )
    outcome = together(*shown, np.sign(rows.reward[open_ended]).astype(int))
    residual = cut - chance
    total, own = np.bincount(outcome, residual), np.bincount(outcome, residual**2)
    excess, error = total**2 - own, np.sqrt(2 * (own**2).sum())
    explained = (excess / np.maximum(np.bincount(outcome) - 1, 1)).sum()
    if excess.sum() > _SURE * error and explained > 0.1 * own.sum():
        rows.refuse(
            rows.flag("truncated") & open_ended,
            "truncated",
            "episodes are cut off by what happens in them, and terminate at one step number or "
            f"never, so terminated and truncated seem to be swapped. If not, {otherwise}",
        )
