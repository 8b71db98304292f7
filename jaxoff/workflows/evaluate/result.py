"""What `compare` returns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxoff.workflows.shared.figures import Quantity
from jaxoff.workflows.shared.report import NAMES, Report
from jaxoff.workflows.shared.result import Result, Section, quoted, span


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Several policies on one log. Each interval has the stated level on its own.

    Attributes:
        reports: Each policy's report, by name.
        baseline: The name of the policy that the others are set against, or "logged".
        differences: Each other policy's value less the baseline's, paired on the same data.
        weighted_differences: With logged probabilities, each of those by "per_decision" and
            "doubly_robust" weighting.
        certified: With a stated range, each difference's certified interval, where there is one.
        confounded: With `confounding`, each difference's interval under it.
        difference: Takes two names, either of which may be "logged", to the first less the second.
        discount: The discount, which is 0 for a one-step problem.
    """

    reports: Mapping[str, Report]
    baseline: str
    differences: Mapping[str, Quantity]
    weighted_differences: Mapping[str, Mapping[str, Quantity]]
    certified: Mapping[str, tuple[float, float]]
    confounded: Mapping[str, tuple[float, float]]
    difference: Callable[[str, str], Quantity] = dataclasses.field(repr=False)
    discount: float

    def __getitem__(self, name: str) -> Report:
        return self.reports[name]

    def rows(self) -> list[dict[str, Any]]:
        """Return the records of each report, and of each difference from the baseline."""
        rows = [{"policy": name, **row} for name, x in self.reports.items() for row in x.rows()]
        blank = dict.fromkeys(rows[0]) | {"discount": self.discount}
        for name, x in self.differences.items():
            records = {"difference": x.record()}
            records |= {
                f"{k}_difference": y.record() for k, y in self.weighted_differences[name].items()
            }
            for kind in "certified", "confounded":
                if ends := getattr(self, kind).get(name):
                    records[f"{kind}_difference"] = {"lower": ends[0], "upper": ends[1]}
            rows += [blank | {"policy": name, "quantity": k, **y} for k, y in records.items()]
        return rows

    def sections(self) -> list[Section]:
        """Return the headings, each with its table or its sentences."""
        reports = self.reports.items()
        values = [
            {"policy": quoted(name), **x.estimate.cells(), "unseen": f"{x.unseen_probability:.3g}"}
            for name, x in reports
        ]
        for column in "certified", "confounded":
            if any(getattr(x, column) for _, x in reports):
                for row, (_, x) in zip(values, reports, strict=True):
                    row[column] = span(ends, x.stderr) if (ends := getattr(x, column)) else ""
        gains = [
            {"policy": quoted(name), **x.cells()}
            | {
                kind: span(found[name], x.stderr) if name in found else ""
                for kind in ("certified", "confounded")
                if (found := getattr(self, kind))
            }
            for name, x in self.differences.items()
        ]
        weighted = [
            {
                "policy": quoted(name),
                "": NAMES[kind],
                **x.cells(),
                "effective episodes": f"{self.reports[name].importance[kind].effective_size:,.0f}",
            }
            for name, found in self.weighted_differences.items()
            for kind, x in found.items()
        ]
        curves = [
            {"horizon": f"{points[0].horizon:,}"}
            | {
                f"{quoted(name)} ": "{value} {interval}".format(**x.estimate.cells())
                for name, x in zip(self.reports, points, strict=True)
            }
            for points in zip(*(x.curve for _, x in reports), strict=True)
        ]
        verdicts = {x.verdict for _, x in reports}
        lead = verdicts if len(verdicts) == 1 else [f"{quoted(k)}: {x.verdict}" for k, x in reports]
        first = next(iter(self.reports.values()))
        shared = [note for note in first.notes if all(note in x.notes for _, x in reports)]
        own = [f"{quoted(k)}: {note}" for k, x in reports for note in x.notes if note not in shared]
        return [
            *(Section(x) for x in lead if x),
            Section(first.setting(), values),
            *([Section(f"Paired gain over {quoted(self.baseline)}", gains)] if gains else []),
            *([Section("The same by importance weights", weighted)] if weighted else []),
            *([Section("Value by horizon", curves)] if curves else []),
            *([Section("Notes", lines=own + shared)] if own or shared else []),
        ]
