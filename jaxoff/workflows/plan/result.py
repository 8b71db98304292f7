"""What `plan` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxoff.logs.labelled import Slots, policy_rows
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.logs.narrowing import widened
from jaxoff.workflows.shared.policy_table import Labelled, PolicyTable
from jaxoff.workflows.shared.result import Section, discounting, quoted

_LISTED = 5


@dataclasses.dataclass(frozen=True)
class Option:
    """One way of logging the new episodes.

    Attributes:
        episodes: How many give the wanted width, or None if no number does.
        steps: The steps that they are expected to have.
        loss: The discounted return that one of them earns less than one of the target's.
        loss_stderr: The standard error of that, which is 0 for a known model.
    """

    episodes: int | None
    steps: int | None
    loss: float
    loss_stderr: float

    def cells(self) -> dict[str, str]:
        """Return it as a row of text."""
        sizes = ("never" if x is None else f"{x:,}" for x in (self.episodes, self.steps))
        names = "episodes", "steps", "return given up"
        row = dict(zip(names, (*sizes, f"{self.loss:.3g}"), strict=True))
        return row | {"stderr": f"{self.loss_stderr:.2g}"}


@dataclasses.dataclass(frozen=True)
class LackingPair:
    """A pair, its steps now and once the plan is carried out, and its share of the width now."""

    state: Label
    action: Label
    steps: int
    planned_steps: int
    share: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan(PolicyTable):
    """How much more data gives an interval of the wanted width, and how to collect it.

    Attributes:
        episodes: How many more episodes, if they are logged with `behavior`.
        behavior: The planned policy, as `{state: {action: probability}}`. It leaves out the
            states of which neither the pilot nor the target says anything.
        options: The same for each way of logging: "planned", "logged" (the present one, if
            known), "uniform" and "target".
        lacking: The pairs that add most to the present width, unless it is narrow enough.
        width: The wanted width, from end to end.
        present_width: That of the pilot's interval, or None for a model.
        notes: Warnings and assumptions, in plain words.
        confidence: The interval's level.
        discount: The discount, which is 0 for a one-step problem.
        step_limit: The most steps that a new episode is taken to have.
        num_episodes: The episodes in the pilot.
        table: What `probabilities` is made from.
        slots: The actions of its columns, if each state numbers its own.
        pilot: The pilot log, or None for a model.
    """

    episodes: int
    behavior: Mapping[Label, Mapping[Label, float]]
    options: Mapping[str, Option]
    lacking: tuple[LackingPair, ...]
    width: float
    present_width: float | None
    notes: tuple[str, ...]
    confidence: float
    discount: float
    step_limit: int
    num_episodes: int
    table: Float[np.ndarray, "S K"] = dataclasses.field(repr=False)
    slots: Slots = dataclasses.field(repr=False)
    pilot: Log | None = dataclasses.field(repr=False)

    @property
    def probabilities(self) -> Float[np.ndarray, "S A"]:
        """`behavior` as an array, in the order of the sorted labels."""
        log = self.pilot
        return self.table if log is None else widened(self.table, self.slots, len(log.actions))

    def rows(self) -> list[dict[str, Any]]:
        """Return the planned behavior as a policy table."""
        columns = {} if self.pilot is None else self.pilot.columns
        return policy_rows(self.behavior, columns, self.discount)

    def _exported(self) -> tuple[Labelled, Log | None]:
        return self.behavior, self.pilot

    def sections(self) -> list[Section]:
        """Return the headings, each with its table or its sentences."""
        interval = f"a {100 * self.confidence:.12g}% interval of width"
        discount = f"{discounting(self.discount)}."
        if not self.episodes:
            present = f"{self.num_episodes:,} give {interval} {self.present_width:.3g}"
            verdict = f"No more episodes are needed for width {self.width:.3g}"
            return [Section(f"{verdict}: the pilot's {present}. {discount}")]
        heading = f"{self.episodes:,} more episodes give {interval} {self.width:.3g}. {discount}"
        if self.present_width is not None:
            heading += f" The pilot's {self.num_episodes:,} give {self.present_width:.3g}."
        options = [{"logging": name, **x.cells()} for name, x in self.options.items()]
        lacking = [self._cells(pair) for pair in self.lacking[:_LISTED]]
        return [
            Section(heading, options),
            *([Section("Pairs that lack data most", lacking)] if lacking else []),
            *([Section("Notes", lines=self.notes)] if self.notes else []),
        ]

    def _cells(self, pair: LackingPair) -> dict[str, str]:
        return {
            "state": quoted(pair.state),
            "action": quoted(pair.action),
            "share of width": f"{pair.share:.1%}",
            "steps": f"{pair.steps:,}",
            "planned steps": f"{pair.planned_steps:,}",
            "planned probability": f"{self.behavior.get(pair.state, {}).get(pair.action, 0):.3g}",
        }
