"""SPIBB's random-MDP benchmark as a plain NumPy loop over models, written for speed.

A dataset's episodes move together, larger datasets extend smaller ones, and each policy is
evaluated by one LAPACK solve over the states. With `shortcuts` it also does as jaxoff does: all
goals are tried at once, and both searches for the baseline bisect.
"""

import numpy as np

STATES, ACTIONS, BRANCHING, DISCOUNT, STEPS = 50, 4, 4, 0.95, 50
PAIRS, ROWS, EYE = STATES * ACTIONS, np.arange(STATES), np.eye(STATES)


def run(seed, num_models, sizes, shortcuts=True, quality=0.9, threshold=10):
    """Return the performances of basic RL, Pi_b and Pi_<=b, as [sizes, methods, models]."""
    random = np.random.default_rng(seed)
    problem = random, sizes, shortcuts, quality, threshold
    return np.stack([_one(*problem) for _ in range(num_models)], axis=-1)


def _one(random, sizes, shortcuts, quality, threshold):
    successors = random.random((PAIRS, STATES)).argpartition(BRANCHING, axis=1)[:, :BRANCHING]
    chances = random.dirichlet(np.ones(BRANCHING), PAIRS)
    goal = (_hardest_goal if shortcuts else _goal_by_goal)(_dense(successors, chances))
    chances[goal * ACTIONS : (goal + 1) * ACTIONS] = 0
    truth = _model(successors, chances, goal)
    uniform = np.full((STATES, ACTIONS), 1 / ACTIONS)
    _, q = _iterate(truth, uniform, _greedy)
    optimum = q[0].max()
    baseline = _baseline(random, truth, q, _values(truth, uniform)[0], quality, shortcuts)
    achieved = []
    for counts in _counts(random, successors, chances, goal, baseline, sizes):
        visits = counts.sum(axis=1, keepdims=True)
        model = _model(successors, counts / np.maximum(visits, 1), goal)
        free = visits.reshape(STATES, ACTIONS) >= threshold
        rules = _greedy, _equal(baseline, free), _at_most(baseline, free)
        achieved.append([_values(truth, _iterate(model, baseline, x)[0])[0] for x in rules])
    plain = _values(truth, baseline)[0]
    return (np.array(achieved) - plain) / (optimum - plain)


def _dense(successors, chances):
    table = np.zeros((PAIRS, STATES))
    table[np.arange(PAIRS)[:, None], successors] = chances
    return table


def _model(successors, chances, goal):
    """Return the discounted transitions, and the mean rewards."""
    table = _dense(successors, DISCOUNT * chances).reshape(STATES, ACTIONS, STATES)
    return table, table[:, :, goal] / DISCOUNT


def _values(model, policy):
    flow = (policy[:, None] @ model[0])[:, 0]
    return np.linalg.solve(EYE - flow, np.einsum("sa,sa->s", policy, model[1]))


def _iterate(model, policy, respond):
    while True:
        q = model[1] + model[0] @ _values(model, policy)
        better = respond(q)
        if np.einsum("sa,sa->s", better - policy, q).max() < 1e-14:
            return better, q
        policy = better


def _greedy(q):
    return EYE[q.argmax(axis=1), :ACTIONS]


def _equal(baseline, free):
    kept, barred = baseline * ~free, np.where(free, 0, -np.inf)
    movable = (baseline - kept).sum(axis=1, keepdims=True)
    return lambda q: kept + movable * _greedy(q + barred)


def _at_most(baseline, free):
    room = np.where(free, 1, baseline)

    def respond(q):
        order = ROWS[:, None], np.argsort(-q, axis=1)
        ranked, policy = room[order], np.empty_like(q)
        policy[order] = np.minimum(np.maximum(1 - ranked.cumsum(axis=1) + ranked, 0), ranked)
        return policy

    return respond


def _hardest_goal(table):
    """Run value iteration for every goal, until its bounds settle which is hardest."""
    table = np.ascontiguousarray(table.reshape(STATES, ACTIONS, -1).swapaxes(0, 1))
    values, floor = EYE, DISCOUNT**STEPS
    while True:
        best = (table @ values).max(axis=0)
        new = np.maximum(DISCOUNT * best, EYE)
        low, gap, values = best[0, 1:], (new - values).max(axis=0)[1:] / (1 - DISCOUNT), new
        pick = np.where(low > floor, low, np.inf).argmin()
        if ((low + gap > floor) & (low < low[pick] + gap[pick])).sum() <= 1:
            return pick + 1


def _goal_by_goal(table):
    table, values = DISCOUNT * table.reshape(STATES, ACTIONS, STATES), np.full(STATES, np.inf)
    for goal in range(1, STATES):
        ending = table * (goal != ROWS)[:, None, None]
        model = ending, ending[:, :, goal] / DISCOUNT
        values[goal] = _iterate(model, np.full((STATES, ACTIONS), 1 / ACTIONS), _greedy)[1][0].max()
    return np.where(values > DISCOUNT**STEPS, values, np.inf).argmin()


def _softmax(logits):
    weight = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weight / weight.sum(axis=1, keepdims=True)


def _baseline(random, model, q, plain, quality, shortcuts):
    def lowered(logits, high, share):
        low, target = 0, plain + share * (q[0].max() - plain)
        while high - low > 1:
            middle = (low + high) // 2 if shortcuts else low + 1
            fallen = _values(model, _softmax(logits(middle)))[0] <= target
            low, high = (low, middle) if fallen else (middle, high)
        return logits(high)

    soft = lowered(lambda turns: 2e6 * 0.9**turns * q, 256, (1 + quality) / 2)
    states, nudge = random.integers(0, STATES, 64 * STATES), np.log(0.9) * _greedy(q)

    def nudged(turns):
        return soft + np.bincount(states[:turns], minlength=STATES)[:, None] * nudge

    return _softmax(lowered(nudged, len(states), quality))


def _counts(random, successors, chances, goal, baseline, sizes):
    """Walk all the episodes together, and return each size's counts of the cells."""
    width = ACTIONS * BRANCHING
    edges = (baseline.reshape(-1, 1) * chances).reshape(STATES, width).cumsum(axis=1)
    edges[:, -1] = 1
    edges, successors = (edges + ROWS[:, None]).ravel(), successors.ravel()
    offset = np.repeat(np.arange(len(sizes)), np.diff([0, *sizes])) * len(edges)
    state, taken = np.zeros(sizes[-1], int), []
    for _ in range(STEPS):
        cell = edges.searchsorted(state + random.random(len(state)), side="right")
        taken.append(offset + cell)
        state = successors[cell]
        going = state != goal
        state, offset = state[going], offset[going]
        if not len(state):
            break
    counts = np.bincount(np.concatenate(taken), minlength=len(sizes) * len(edges))
    return counts.reshape(len(sizes), PAIRS, BRANCHING).cumsum(axis=0)
