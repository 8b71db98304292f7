"""A default report on 5 million Parquet rows, beside Polars reading and counting them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

import jaxoff as jo
from experiments.benchmarks.timing import Row, compare

ROWS, ACTIONS, BRANCHING, LENGTH = 5_000_000, 4, 5, 25
_EPISODES_AT_ONCE = 40_000


def write_log(path: Path, size: int, states: int, *, hub: bool = False, text: bool = False) -> dict:
    """Write about `size` steps of a random walk, and return a policy to evaluate.

    Episodes terminate at 2% of their steps or are cut after 25. With `hub`, a fifth of the steps
    return to state 0, which leads everywhere.
    """
    random = np.random.default_rng(0)
    successors = random.integers(states, size=(states, ACTIONS, BRANCHING))
    writer, first = None, 0
    while size > 0:
        table = _walk(random, successors, first, hub).head(size)
        if text:
            labels = {x: pl.format("s{}", x) for x in ("state", "next_state")}
            table = table.with_columns(**labels)
        writer = writer or pq.ParquetWriter(path, table.to_arrow().schema)
        writer.write_table(table.to_arrow(), row_group_size=2**18)
        size, first = size - len(table), first + _EPISODES_AT_ONCE
    writer.close()
    return {f"s{s}" if text else s: s % ACTIONS for s in range(states)}


def _walk(
    random: np.random.Generator, successors: np.ndarray, first: int, hub: bool
) -> pl.DataFrame:
    shape, states = (LENGTH, _EPISODES_AT_ONCE), len(successors)
    action, branch = random.integers(ACTIONS, size=shape), random.integers(BRANCHING, size=shape)
    path = random.integers(states, size=(LENGTH + 1, shape[1]))
    for step in range(LENGTH):
        onward = successors[path[step], action[step], branch[step]]
        if hub:
            onward = np.where(path[step] == 0, path[step + 1], onward * (branch[step] > 0))
        path[step + 1] = onward
    ends = random.random(shape) < 0.02
    step, episode = np.indices(shape)
    columns = {
        "episode": first + episode,
        "step": step,
        "state": path[:-1],
        "action": action,
        "reward": random.normal(path[:-1] / states),
        "next_state": path[1:],
        "terminated": ends,
    }
    alive = (ends.cumsum(axis=0) - ends == 0).T
    return pl.DataFrame({name: x.T[alive] for name, x in columns.items()})


def count_transitions(path: Path) -> pl.DataFrame:
    return pl.read_parquet(path).group_by("state", "action", "next_state").len()


def rows() -> Iterator[Row]:
    for text in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "log.parquet"
            policy = write_log(path, ROWS, 1000, text=text)
            yield compare(
                f"evaluate: 5 million Parquet rows, 1,000 {'text' if text else 'integer'} states",
                lambda path=path, policy=policy: jo.evaluate(path, policy, 0.95).value,
                "Polars, read and count only",
                lambda path=path: count_transitions(path),
                repeats=5,
            )
