"""Makes a log of rows that are whole steps, in order."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.episodes import Episodes
from jaxoff.logs.features import Feature, Features
from jaxoff.logs.labels import ABSENT, Coded, compacted, renumbered, unite
from jaxoff.logs.layouts import as_steps
from jaxoff.logs.log import Log, all_available
from jaxoff.logs.rows import Ends, Missing, RawRows
from jaxoff.runtime import run_starts


def check_options(ends: Ends, missing: Missing) -> None:
    """Refuse an unknown way of ending episodes."""
    checks.one_of("ends", ends, "terminated", "truncated", None)
    checks.one_of("missing", missing, "error", "cut")


def assemble(rows: RawRows, ends: Ends = None, missing: Missing = "error") -> Log:
    """Make a log of rows that lie episode by episode."""
    check_options(ends, missing)
    return from_steps(as_steps(rows, missing), ends)


def from_steps(rows: RawRows, ends: Ends) -> Log:
    """Make a log of what `as_steps` returns. An episode without a flag ended as `ends` says."""
    assert rows.next_state is not None
    following = rows.next_state
    if rows.unused:
        own, following = compacted(rows.state, following)
        rows = rows.changed(state=own, action=compacted(rows.action)[0])
    features = None
    if rows.measurements is not None:
        features, following = (
            _features(rows, following),
            Coded(np.minimum(following.codes, 0), [ABSENT]),
        )
        rows = rows.changed(state=Coded(0 * rows.state.codes, [ABSENT]))
    first, (state, states) = rows.first, rows.state
    boundaries = np.append(np.flatnonzero(first), len(first)).astype(np.int32)
    heads = boundaries[:-1]
    _check_discrete(rows)
    actions, _, action = unite((), rows.action.labels)
    joined = np.False_ if rows.joined is None else rows.joined[heads]
    episodes = Episodes(
        state=state,
        action=renumbered(rows.action.codes, action),
        reward=rows.reward,
        next_state=following.codes,
        terminated=_terminations(rows, np.roll(first, -1), ends),
        stopped=np.zeros(len(state), bool),
        boundaries=boundaries,
        initial_state=np.where(joined, -1, state[heads]),
        available=all_available(len(states), len(actions)),
        overflow=np.False_,
        valid=np.True_,
        behavior_probability=_probabilities(rows),
        cluster=_clusters(rows, first),
    )
    return Log(episodes, tuple(states), actions, rows.unused, features=features)


def _features(rows: RawRows, following: Coded) -> Features:
    assert rows.measurements is not None
    final = following.codes[rows.last]
    numbers = np.array(rows.state.labels)[np.append(rows.state.codes, final)]
    columns = {name: Feature(x[numbers].astype(float)) for name, x in rows.measurements.items()}
    return Features(columns, final >= 0)


def _check_discrete(rows: RawRows) -> None:
    """Refuse fractional labels that hardly ever repeat, from which a table learns nothing."""
    for role, (codes, labels) in {"state": rows.state, "action": rows.action}.items():
        if len(labels) > max(100, 0.9 * len(codes)):
            example = labels[len(labels) // 3]
            parts = example if isinstance(example, tuple) else [example]
            if any(isinstance(x, float) for x in parts):
                problem = f"nearly every {role} is another measurement, such as {example!r}"
                how = ", with jo.logs.binned, or give them as features" * (role == "state")
                raise rows.error(role, 0, f"{problem}; bin them first{how}")


def _terminations(
    rows: RawRows, last: Bool[np.ndarray, " T"], ends: Ends
) -> Bool[np.ndarray, " T"]:
    unflagged = last if rows.truncated is None else last & ~rows.truncated
    if rows.terminated is None and ends is None:
        problem = (
            "the log does not say whether this episode was over, or only cut off. Pass "
            "ends='terminated' (--ends terminated) if nothing could be earned after such last "
            "rows, ends='truncated' if the process went on, or name the column that says so, "
            "with columns={'terminated': ...} (--columns terminated=...)"
        )
        rows.refuse(unflagged, "episode", problem)
    terminated = np.zeros(len(last), bool) if rows.terminated is None else rows.terminated
    return terminated | unflagged if ends == "terminated" else terminated


def _probabilities(rows: RawRows) -> Float[np.ndarray, " T"] | None:
    p = rows.behavior_probability
    if p is not None:
        problem = "cannot be the probability of an action that was taken"
        bad = ~((p > 0) & (p <= 1 + 1e-6))
        rows.refuse(bad, "behavior_probability", lambda at: f"{p[at]} {problem}")
    return p


def _clusters(rows: RawRows, first: Bool[np.ndarray, " T"]) -> Int[np.ndarray, " N"] | None:
    if rows.cluster is None:
        return None
    problem = "the cluster changes within an episode; if episode ids restart in each cluster, pass "
    problem += "both columns as the episode"
    rows.refuse(run_starts(rows.cluster.codes) & ~first, "cluster", problem)
    return rows.cluster.codes[first]
