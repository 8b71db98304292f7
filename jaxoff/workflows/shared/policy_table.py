"""Writes a result whose rows are a policy, if reading the file would give that policy back."""

import abc
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxoff.logs.deciding import decide
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.logs.policies import Policy, read_policies
from jaxoff.logs.roles import Columns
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

    def decide(
        self, rows: Any, *, columns: Columns | None = None, **text: Any
    ) -> list[dict[Label, float]]:
        """Return the policy's `{action: probability}` for new raw rows, as `jo.logs.decide` does.

        The state is built as it was for the log, with the same edges between its bins.
        """
        policy, log = self._exported()
        own = {} if log is None else {role: list(x) for role, x in log.columns.items()}
        return decide(policy or None, rows, columns={**(columns or {}), **own}, **text)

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
    found = _pairs(read)
    for pair, p in _pairs(own[0]).items() if own else ():
        if abs(found.get(pair, 0) - p) * p > 1e-12:
            raise ValueError(f"{log.name_pair(*pair)} {advice}")


def _pairs(policy: Policy) -> dict[tuple[int, int], float]:
    pairs = zip(policy.state.tolist(), policy.action.tolist(), strict=True)
    return dict(zip(pairs, policy.probability.tolist(), strict=True))
