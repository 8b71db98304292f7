"""`jo.evaluate` with features, beside fitted Q evaluation by scikit-learn's gradient boosting.

Both get the same logs and both cores. The peer has its default settings, one model with the action
as a category, and as many rounds as leave 1% of the discounted episodes unfinished. It gives no
interval and no gain. Errors are root mean squares, over the logs that are timed.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import jaxoff as jo
from experiments.benchmarks.apart import measured
from experiments.benchmarks.timing import Row
from experiments.features.problems import REPORT, Problem, cohort

LOGS = 4


def fitted_q(problem: Problem, log: dict[str, np.ndarray]) -> float:
    from sklearn.ensemble import HistGradientBoostingRegressor

    x = np.stack([log[name] for name in problem.features], axis=1)
    law, goes_on = problem.target(x), ~log["terminated"]
    used = np.flatnonzero(~log["truncated"].any() | (log["step"] < problem.limit - 1))
    row, action = np.nonzero(law)
    taken, asked = np.column_stack([log["action"], x])[used], np.column_stack([action, x[row]])
    values = np.zeros(len(x))
    for _ in range(problem.horizon or _rounds(problem, log)):
        wanted = log["reward"] + problem.discount * goes_on * np.roll(values, -1)
        model = HistGradientBoostingRegressor(categorical_features=[0], random_state=0)
        found = model.fit(taken, wanted[used]).predict(asked)
        values = np.bincount(row, law[row, action] * found, len(x))
    return values[log["step"] == 0].mean()


def _rounds(problem: Problem, log: dict[str, np.ndarray]) -> int:
    return int(np.ceil(np.log(0.01) / np.log(problem.discount * (1 - log["terminated"].mean()))))


def ours(problem: Problem, log: dict[str, np.ndarray]) -> float:
    options = {"features": problem.features, "horizon": problem.horizon}
    return jo.evaluate(log, problem.rule, problem.discount, **options).value


def _timed(method, problem, log):
    start = time.perf_counter()
    return method(problem, log), time.perf_counter() - start


def _from_file(path: Path) -> float:
    problem = cohort(20, 0)
    return jo.evaluate(path, problem.rule, 1, features=problem.features).value


def rows():
    import polars as pl

    with tempfile.TemporaryDirectory() as folder:
        table = pl.DataFrame(cohort(20, 155_000).log(0))
        table.write_parquet(path := Path(folder) / "log.parquet")
        yield measured(f"Features: {len(table):,} Parquet rows of 20", _from_file, path)
    for name, make in REPORT.items():
        problem = make()
        truth, logs = problem.truth(problem.target, 100_000)[0], map(problem.log, range(LOGS))
        first = _timed(ours, problem, problem.log(LOGS))[1]
        found = np.array([[_timed(x, problem, log) for x in (ours, fitted_q)] for log in logs])
        errors, times = (
            np.sqrt(((found[..., 0] - truth) ** 2).mean(axis=0)),
            np.median(found[..., 1], axis=0),
        )
        job = f"Features, {name}: error {errors[0]:.3g}"
        yield Row(job, first, times[0], f"Fitted Q: error {errors[1]:.3g}", times[1])
