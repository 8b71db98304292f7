"""What `compare` returns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxoff.workflows.shared.report import Quantity, Report
from jaxoff.workflows.shared.result import Result, Section, quoted, span


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Several policies on one log. Each interval has the stated level on its own.

    Attributes:
        reports: Each policy's report, by name.
        baseline: The name of the policy that the others are set against, or "logged".
        differences: Each other policy's value less the baseline's, paired on the same data.
        difference: Takes two names, either of which may be "logged", to the first less the second.
        discount: The discount, which is 0 for a one-step problem.
    """

    reports: Mapping[str, Report]
    baseline: str
    differences: Mapping[str, Quantity]
    difference: Callable[[str, str], Quantity] = dataclasses.field(repr=False)
    discount: float

    def __getitem__(self, name: str) -> Report:
        return self.reports[name]

    def rows(self) -> list[dict[str, Any]]:
        """Return the records of each report, and of each difference from the baseline."""
        rows = [{"policy": name, **row} for name, x in self.reports.items() for row in x.rows()]
        blank = dict.fromkeys(rows[0]) | {"quantity": "difference", "discount": self.discount}
        return rows + [blank | {"policy": k, **x.record()} for k, x in self.differences.items()]

    def sections(self) -> list[Section]:
        """Return the headings, each with its table or its sentences."""
        reports = self.reports.items()
        values = [
            {"policy": quoted(name), **x.estimate.cells(), "unseen": f"{x.unseen_probability:.3g}"}
            for name, x in reports
        ]
        if any(x.certified for _, x in reports):
            for row, (_, x) in zip(values, reports, strict=True):
                row["certified"] = span(x.certified, x.stderr) if x.certified else ""
        gains = [{"policy": quoted(name), **x.cells()} for name, x in self.differences.items()]
        first = next(iter(self.reports.values()))
        shared = [note for note in first.notes if all(note in x.notes for _, x in reports)]
        own = [f"{quoted(k)}: {note}" for k, x in reports for note in x.notes if note not in shared]
        return [
            Section(first.setting(), values),
            *([Section(f"Paired gain over {quoted(self.baseline)}", gains)] if gains else []),
            *([Section("Notes", lines=own + shared)] if own or shared else []),
        ]
