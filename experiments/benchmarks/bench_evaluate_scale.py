"""Time and peak memory of a default report on long logs, and on wide ones."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxoff as jo
from experiments.benchmarks.apart import apart, measured
from experiments.benchmarks.timing import Row

CASES = (
    ("5 million rows, 1,000 states", 5_000_000, 1000, False),
    ("50 million rows, 1,000 states", 50_000_000, 1000, False),
    ("5 million rows, 100,000 states and a hub", 5_000_000, 100_000, True),
)


def _write(path: Path, size: int, states: int, hub: bool) -> dict:
    # Imported here to keep Polars and Arrow out of the process that is measured.
    from experiments.benchmarks.bench_evaluate import write_log

    return write_log(path, size, states, hub=hub)


def _evaluate(path: Path, policy: dict) -> float:
    return jo.evaluate(path, policy, 0.95).value


def _evaluate_thin(size: int, states: int, actions: int) -> float:
    random, row = np.random.default_rng(0), np.arange(size)
    state, action = random.permutation(row % states), random.permutation(row % actions)
    log = {"episode": row // 5, "state": state, "action": action, "reward": random.random(size)}
    return jo.evaluate(log, lambda rows: rows["state"] % actions, 0.9, ends="truncated").value


def thin_rows() -> Iterator[Row]:
    for shape in (20_000, 2000, 1000), (20_000, 10_000, 4000):
        name = "`evaluate`, {:,} rows, {:,} states, {:,} actions".format(*shape)
        yield measured(name, _evaluate_thin, *shape)


def rows() -> Iterator[Row]:
    yield from thin_rows()
    for name, *shape in CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "log.parquet"
            row = measured(f"`evaluate`, {name}", _evaluate, path, apart(_write, path, *shape))
        yield row
