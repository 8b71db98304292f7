"""Writes a result whose rows are a policy, if reading the file would give that policy back."""

import abc
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.logs.policies import read_policies
from jaxoff.workflows.shared.result import Result

Labelled = Mapping[Label, Mapping[Label, float]]


class PolicyTable(Result):
    """A result that exports a policy."""

    @abc.abstractmethod
    def _exported(self) -> tuple[Labelled, Log | None]:
        """Return the policy, and the log whose labels it has. A model's indices need no check."""

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as a table that `jo.evaluate` reads, with `follow_logged=True`.

        Text that a spreadsheet would run as a formula gets a leading quote, which reading removes.
        A label that text cannot keep, such as one that ends in a space, is refused.
        """
        super().to_csv(path)

    def _csv(self) -> bytes:
        data, (policy, log) = super()._csv(), self._exported()
        if log is not None:
            with tempfile.TemporaryDirectory(prefix="jaxoff") as folder:
                (draft := Path(folder, "policy.csv")).write_bytes(data)
                _check_reads_back(draft, policy, log)
        return data


def _check_reads_back(path: Path, policy: Labelled, log: Log) -> None:
    advice = "would not read back from CSV; save pandas.DataFrame(result.rows()) as Parquet"
    try:
        log, [read, *own] = read_policies(log, [path, *([policy] if policy else [])], decimal=".")
    except ValueError as error:
        cause = str(error).replace(str(path), "the file").partition("; ")[0]
        raise ValueError(f"{cause}, so the policy's labels {advice}") from error
    for differs in (abs(read.probabilities - x.probabilities) * x.probabilities for x in own):
        for state, action in np.argwhere(differs > 1e-12)[:1]:
            pair = f"state {log.states[state]!r} with action {log.actions[action]!r}"
            raise ValueError(f"{pair} {advice}")
