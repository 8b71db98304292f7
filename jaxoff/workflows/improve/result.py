"""What `improve` returns."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxoff.logs.labelled import policy_rows
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.workflows.shared.files import would_replace, write_whole
from jaxoff.workflows.shared.policy_table import Labelled, PolicyTable
from jaxoff.workflows.shared.report import Report
from jaxoff.workflows.shared.result import Section, number, quoted, span


@dataclasses.dataclass(frozen=True)
class Change:
    """An action that the policy takes more often: its logged share, and its new probability."""

    state: Label
    action: Label
    logged: float
    probability: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Improvement(PolicyTable):
    """A proposed policy, and whether cross-validation shows that it is better.

    Attributes:
        recommended: Whether the interval of `report.gain` lies above 0, on a sound basis and under
            any `confounding`. If not, keep the current behavior: even a copy of it that is fitted
            to a small log is often worse.
        policy: `{state: {action: probability}}`. A state is left out, meaning "as logged", if the
            fitted episodes never saw it, or too seldom to change it. With features, it is a
            `jo.logs.Rule`.
        report: The policy's evaluation on the held-out fifth. Its gains and its checks on the
            model are those of the whole log.
        changes: The largest changes, by the number of logged steps that they would have altered.
        caution: The proposal's caution; see `jo.decisions.propose`.
        num_fitted: The episodes that the policy was fitted to.
        held_out: The other episodes, as a log that `jo.evaluate` takes.
        discount: The discount, which is 0 for a one-step problem.
        certified_gain: The certified interval of the gain, from the held-out episodes, if the
            report has a certified value and there is no `initial`.
    """

    recommended: bool
    policy: Mapping[Label, Mapping[Label, float]]
    report: Report
    changes: tuple[Change, ...]
    caution: float
    num_fitted: int
    held_out: Log = dataclasses.field(repr=False)
    discount: float
    certified_gain: tuple[float, float] | None = None
    _TEST: ClassVar[str] = "cross-validation"

    def rows(self) -> list[dict[str, Any]]:
        """Return the policy as records, with the log's own columns for labels of several parts."""
        log = self.held_out
        # A table needs a row, and one of probability 0 says nothing.
        policy = self.policy or {log.states[0]: {log.actions[0]: 0.0}}
        return policy_rows(policy, log.columns, self.discount)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as a table that `jo.evaluate` reads, with `follow_logged=True`.

        A label that text cannot keep, such as one that ends in a space, is refused. See `save`.
        """
        self.save(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as `jo.evaluate` reads it: a table as CSV, and a rule as JSON.

        A policy that is not recommended may go to a new file, but never replaces another.
        """
        data = self._file()
        if not self.recommended and would_replace(path, data):
            raise FileExistsError(
                f"the policy is not recommended, so {path} was left as it is; to keep the policy "
                "anyway, write it to a new file"
            )
        write_whole(path, data)

    def _exported(self) -> tuple[Labelled, Log]:
        return self.policy, self.held_out

    def _file(self) -> bytes:
        return self._csv()

    def sections(self) -> list[Section]:
        """Return the verdict and the policy's changes, and then the report."""
        report, setting = self.report, self.report.setting()
        gain = " The gain is cross-validated on the whole log." * (not report.features)
        rest = [
            x._replace(heading=f"Held out: {setting}{gain}") if x.heading == setting else x
            for x in report.sections()
            if x.heading != report.verdict
        ]
        ends = self.certified_gain
        proved = (
            ends and f"The held-out episodes certify a gain within {span(ends, report.stderr)}."
        )
        verdict = " ".join(filter(None, [self._verdict(), proved or None, report.verdict]))
        return [Section(verdict), self._proposal(), *rest]

    def _proposal(self) -> Section:
        changes = [
            {
                "state": quoted(x.state),
                "action": quoted(x.action),
                "logged": f"{x.logged:.1%}",
                "proposed": f"{x.probability:.1%}",
            }
            for x in self.changes
        ]
        scope = (
            f"The policy sets {len(self.policy):,} of the log's {len(self.held_out.states):,} "
            f"states; elsewhere, act as logged. It was fitted to {self.num_fitted:,} episodes."
        )
        return Section(scope + " Its largest changes:" * bool(changes), changes)

    def _verdict(self) -> str:
        report, keep = self.report, "Not recommended: keep the current behavior."
        if report.basis == "none":
            return keep
        if (gain := report.gain) is None or not self.policy:
            return f"{keep} The log supports no change."
        shown = f"{number(gain.value, gain.stderr)} {span(gain.interval, gain.stderr)}"
        if self.recommended:
            return f"Recommended. By {self._TEST} it gains {shown} over the logged behavior."
        if gain.interval[0] <= 0:
            return f"{keep} {self._TEST.capitalize()} shows no sure gain: {shown}."
        return f"{keep} The gain, {shown}, could be due to something that only the logger saw."
