"""Coverage of the certificate, and of each part, on cases built to break it."""

import functools

import jax
import numpy as np

import jaxoff as jo
from experiments import output
from experiments.certificates.cases import ACTIONS, CASES, STATES, Case, keys, simulate
from jaxoff.certificates import parts
from jaxoff.certificates.question import Question, ask

LEVELS, NUM_DATASETS, CHUNK = (0.5, 0.9, 0.95), 2000, 100
_EFFORT = parts.Effort(capacity=3 * STATES * ACTIONS)


@functools.partial(jax.jit, static_argnames="independent")
def _certify(keys: jax.Array, logs: jo.Episodes, question: Question, independent: bool) -> dict:
    """Run on a batch what `jo.evaluate` runs on one log, with `in_order` if the logger adapts."""

    def one(key: jax.Array, log: jo.Episodes) -> dict:
        if independent:
            found, valid = parts.all_parts(key, log, (question,), True, False, _EFFORT)
        else:
            found, valid = parts.ordered_parts(log, (question,), _EFFORT)
        return {"certificate": jax.numpy.stack(parts.intersect(found, valid)), **found}

    return jax.vmap(one)(keys, logs)


def rows(name: str, case: Case, seed: int, num_datasets: int) -> list[dict]:
    found: dict[float, list] = {level: [] for level in LEVELS}
    size = num_datasets if case.num_episodes < 10**4 else num_datasets // 10
    for first in range(seed * NUM_DATASETS, seed * NUM_DATASETS + size, CHUNK):
        logs, seeds = simulate(case, CHUNK, first), keys(case, CHUNK, first)
        for level in LEVELS:
            known = case.policy, case.discount, None, case.return_range, level, case.horizon
            question = ask(logs.available[0], np.dtype(float), *known)
            found[level].append(_certify(seeds, logs, question, case.behavior is not None))
    return [_summary(name, case, level, chunks) for level, chunks in found.items()]


def _summary(name: str, case: Case, level: float, chunks: list[dict]) -> dict:
    ends = jax.tree.map(lambda *x: np.concatenate(x), *chunks)
    truth, whole = case.truth, ends["certificate"]
    held = {x: float(np.mean((y[:, 0] <= truth) & (truth <= y[:, 1]))) for x, y in ends.items()}
    width = float(np.mean(whole[:, 1] - whole[:, 0]) / np.ptp(case.return_range))
    row = {"case": name, "level": level, "datasets": len(whole), "width_over_range": width}
    return row | {"certificate": held.pop("certificate")} | held


def main(num_datasets: int = NUM_DATASETS) -> None:
    table = []
    with jax.enable_x64():
        for seed, (name, case) in enumerate(CASES.items()):
            table += rows(name, case, seed, num_datasets)
            cells = [f"{row['certificate']:.2%}" for row in table[-len(LEVELS) :]]
            print(
                "|",
                name,
                "|",
                " | ".join(cells),
                f"| {table[-1]['width_over_range']:.2f} |",
                flush=True,
            )
    output.save("certificate_coverage", table)
    if failed := [row for row in table if row["certificate"] < row["level"]]:
        raise SystemExit(f"coverage is below its level: {failed}")
