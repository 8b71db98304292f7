"""Keeps a study's results in a file as they come, so that it can be stopped and resumed.

The file is JSON Lines: a header, then one line for each chunk of datasets, in order. Lines are
only ever added, so a stop can cost no more than an unfinished last line. A writer locks the file
itself, so the lock holds under any of its names, and ends with the process however that ends.
"""

import contextlib
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxoff.methods.task import Results
from jaxoff.runtime import ArrayLike
from jaxoff.runtime.chunks import joined
from jaxoff.runtime.devices import from_all_processes, processes_agree
from jaxoff.workflows.shared.result import json_data
from jaxoff.workflows.study.head import VALUES, Head, assemble, told
from jaxoff.workflows.study.result import Study
from jaxoff.workflows.study.sweep import Case

FORMAT, VERSION = "jaxoff-study", 2


class _Stored(NamedTuple):
    head: Head
    settings: dict[str, Any]
    parts: list[Results]
    size: int  # In bytes, up to the end of the last whole line.


def load_study(path: str | os.PathLike[str]) -> Study:
    """Read the datasets that `jo.study(..., output=path)` has finished.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     problem = jax.random.key(0), jo.envs.chain(), np.full((5, 2), 0.5), [1] * 5
    ...     _ = jo.study(*problem, num_datasets=256, output=f"{folder}/study.jsonl")
    ...     jo.load_study(f"{folder}/study.jsonl").num_datasets
    256
    """
    with open(path, "rb") as file:
        stored = _read(Path(path), file)
    if stored is None or not stored.parts:
        raise ValueError(f"{path} holds no finished dataset yet")
    return assemble(stored.head, told(stored.settings), joined(stored.parts))


def options_of(cases: list[Case]) -> dict[str, Any]:
    """Return a study's options as its file keeps them. Some are there only if they are in use."""
    tasks, options = [case.task for case in cases], cases[0].task.options
    by_outcome = any(task.outcome_reward is not None for task in tasks)
    return {
        "unseen": options.unseen,
        "estimate_reward": tasks[0].reward is None and not by_outcome,
        **({"outcome_reward": True} if by_outcome else {}),
        "estimate_initial": options.estimate_initial,
        "horizon": options.horizon,
        "step_limit": options.step_limit,
        **({} if options.discount_stops else {"discount_stops": False}),
        **({"observation": _digest(options.observation)} if options.observation else {}),
    }


def describe(key: PRNGKeyArray, cases: list[Case], family: bool) -> dict[str, Any]:
    """Return what must agree for two studies to be the same, however the model is laid out.

    A family has no digests, since rounding may move its models. Its first chunk identifies it.
    """
    request, task = cases[0]
    words, discount = np.asarray(jax.random.key_data(key)).tolist(), float(request.mdp.discount)
    if family:
        return {"key": words, "mdp": "family", **options_of(cases)}
    mdp, legend = request.mdp.unshared(), request.legend
    layout, kept = legend.layout, mdp.probability > 0
    cells = layout.cell_pair, layout.next_state, layout.terminated, legend.reward, mdp.probability
    outcomes = np.stack([x[kept] for x in cells])
    return {
        "key": words,
        "mdp": _digest(outcomes[:, np.lexsort(outcomes)], mdp.initial),
        "discount": discount,
        "behavior": _digest(*(case.request.behavior for case in cases)),
        "target": _digest(task.target),
        **options_of(cases),
    }


def resumed(
    path: Path,
    settings: dict[str, Any],
    compute: Callable[..., Iterator[Results]],
    complete: Callable[[Results], Head],
    num_datasets: int,
) -> Study:
    """Compute the datasets that the file lacks, adding each chunk to it."""
    with _claimed(path) as file:
        stored = _read(path, file)
        parts = [] if stored is None else stored.parts
        done = sum(len(part.estimates) for part in parts)
        if not processes_agree(done):
            raise ValueError(
                f"the processes see different contents in {path}; use a shared file system"
            )
        # The first chunk is computed even if it is stored: only that can tell that an estimator
        # of the same name is the same estimator.
        (first,) = compute(range(num_datasets), limit=1)
        head = complete(first)
        if stored is None:
            fields = {name: json_data(x) for name, x in head._asdict().items()}
            _add(file, {"format": FORMAT, "version": VERSION, **fields, "settings": settings})
        else:
            _check_same(path, stored, head, settings, first)
            if file.writable():
                file.truncate(stored.size)
        rest = compute(range(done or len(first.estimates), num_datasets))
        for part in itertools.chain([] if done else [first], rest):
            fields = {name: _listed(x) for name, x in part._asdict().items()}
            if part.references is None:
                del fields["references"]  # So the line also suits a file of version 1.
            _add(file, {"first": done, **fields})
            parts.append(part)
            done += len(part.estimates)
    scores = jax.tree.map(lambda x: x[:num_datasets], joined(parts))
    return assemble(head, told(settings), scores)


@contextlib.contextmanager
def _claimed(path: Path) -> Iterator[BinaryIO]:
    """Open the file: locked for writing in process 0, and for reading in the others."""
    with contextlib.ExitStack() as stack:
        file = None
        try:
            if jax.process_index() == 0:
                file = stack.enter_context(_locked(path))
        finally:
            # The others must hear of a failure, or they would wait for process 0 for ever.
            claimed = from_all_processes(np.array([file is not None]))[0]
        if not claimed:
            raise ValueError(f"process 0 cannot write {path}, or another study is writing it")
        yield file or stack.enter_context(open(path if path.exists() else os.devnull, "rb"))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        raise ValueError(f"a study's output must be a file that it can read back; {path} is not")
    with open(path, "a+b") as file:
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise ValueError(
                f"another study is writing {path}; wait until it ends, or use another output"
            )
        try:
            file.seek(0)
            yield file
        finally:
            filelock.unlock_descriptor(file.fileno())


def _check_same(
    path: Path, stored: _Stored, head: Head, settings: dict[str, Any], first: Results
) -> None:
    axes = [name for name in Head._fields if name not in VALUES]
    asked = {name: getattr(head, name) for name in axes} | settings
    found = {name: getattr(stored.head, name) for name in axes} | stored.settings
    if asked.get("outcome_reward") and told(found) == told(asked | {"outcome_reward": False}):
        raise ValueError(
            f"{path} holds a study that was told each pair's mean reward, and this one is told "
            "each outcome's; use another output (load_study still reads this one)"
        )
    if different := [name for name in asked | found if found.get(name) != asked.get(name)]:
        raise ValueError(f"{path} holds a study with another {different[0]}; use another output")
    if stored.parts and not all(map(_agree, stored.parts[0], first)):
        raise ValueError(
            f"the results in {path} do not come out the same now, so an estimator, the problem, "
            "jaxoff or the kind of device has changed; use another output (load_study still "
            "reads this one)"
        )


def _agree(old: np.ndarray | None, new: np.ndarray | None) -> bool:
    if old is None or new is None:
        return old is new
    return np.allclose(old[: len(new)], new[: len(old)], rtol=1e-7, atol=1e-12, equal_nan=True)


def _read(path: Path, file: BinaryIO) -> _Stored | None:
    """Return a file's whole lines, or None if it is empty."""
    line = file.readline(2**20)
    if not line:
        return None
    head, settings = _header(path, line)
    parts, size, done = [], len(line), 0
    for number, line in enumerate(file, 2):
        if not line.endswith(b"\n"):
            break
        parts.append(_chunk(f"{path}, line {number}", line, done, head))
        size, done = size + len(line), done + len(parts[-1].estimates)
    return _Stored(head, settings, parts, size)


def _header(path: Path, line: bytes) -> tuple[Head, dict[str, Any]]:
    try:
        header = json.loads(line)
        version = header["version"] if header["format"] == FORMAT and line.endswith(b"\n") else None
        if version == 1:
            values = {name: None if (x := header[name]) is None else [x] for name in VALUES[:2]}
            header |= dict.fromkeys(["behaviors", "discounts", "baseline"]) | values
        if version in (1, VERSION):
            return _head(header), header["settings"]
    except (ValueError, KeyError, TypeError):
        version = None
    if version is None:
        raise ValueError(f"{path} is not a study's output file; it was left as it is")
    raise ValueError(f"{path} has format version {version}, which needs a newer jaxoff")


def _head(header: dict[str, Any]) -> Head:
    fields = {name: header[name] for name in Head._fields}
    shape = Head(**fields).swept
    for name in VALUES:
        if fields[name] is not None:  # A null among the values is NaN.
            fields[name] = np.array(fields[name], float).reshape(shape).ravel().tolist()
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    return Head(**fields)


def _chunk(place: str, line: bytes, first: int, head: Head) -> Results:
    cases = math.prod(head.swept)
    shape = cases * len(np.unique(head.num_episodes)), np.size(head.estimator)
    shapes = dict.fromkeys(Results._fields, shape) | {"references": (cases, len(VALUES))}
    try:
        record = {"references": None} | json.loads(line)
        fields = {
            name: None
            if record[name] is None
            else np.array(record[name], bool if name == "missed" else float)
            for name in Results._fields
        }
        sound = all(
            x is None or x.shape == (len(record["estimates"]), *shapes[name])
            for name, x in fields.items()
        )
        sound &= (head.truth is None) == (fields["references"] is not None)
        if sound and record["first"] == first:
            return Results(**fields)
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{place} is not the chunk from dataset {first}; cut the file off before it")


def _listed(x: np.ndarray | None) -> Any:
    """JSON has no such numbers, so NaN becomes null, and infinities "inf" and "-inf"."""
    if x is None or x.dtype == bool:
        return None if x is None else x.tolist()
    result = x.astype(object)
    result[np.isnan(x)], result[x == np.inf], result[x == -np.inf] = None, "inf", "-inf"
    return result.tolist()


def _add(file: BinaryIO, record: dict[str, Any]) -> None:
    if file.writable():
        file.write(json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n")
        file.flush()


def _digest(*arrays: ArrayLike) -> str:
    return hashlib.sha256(
        b"".join((np.asarray(x, "<f8") + 0.0).tobytes() for x in arrays)
    ).hexdigest()
