"""What a study has besides its datasets' scores, and how the two make up a `Study`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxoff.methods.task import Results
from jaxoff.workflows.study.result import Study

VALUES = "truth", "optimum", "baseline"


class Head(NamedTuple):
    """The axes of a `Study`, and its exact values: one for each case, or None for a family."""

    num_episodes: int | tuple[int, ...]
    estimator: str | tuple[str, ...]
    behaviors: tuple[str, ...] | None = None
    discounts: tuple[float, ...] | None = None
    truth: tuple[float, ...] | None = None
    optimum: tuple[float, ...] | None = None
    baseline: tuple[float, ...] | None = None

    @property
    def swept(self) -> tuple[int, ...]:
        """The shape of the cases."""
        return tuple(len(x) for x in (self.behaviors, self.discounts) if x is not None)


def told(settings: Mapping[str, Any]) -> dict[str, str]:
    """Describe what the estimators of a study with these settings were told."""
    known = (
        "known for each outcome" if settings.get("outcome_reward") else "mean known for each pair"
    )
    return {
        "reward": "estimated" if settings.get("estimate_reward") else known,
        "initial": "estimated" if settings.get("estimate_initial") else "known",
    }


def assemble(head: Head, known: Mapping[str, str], scores: Results) -> Study:
    """Build a study from [datasets, cases x episode counts in increasing order, estimators]."""
    rows = np.searchsorted(np.unique(head.num_episodes), head.num_episodes)
    columns = 0 if isinstance(head.estimator, str) else slice(None)

    def arranged(x: np.ndarray) -> np.ndarray:
        x = np.moveaxis(x.reshape(len(x), *head.swept, -1, x.shape[-1])[..., columns], 0, -1)
        return x.take(rows, axis=len(head.swept))

    fields: dict[str, Any] = scores._asdict()
    references = fields.pop("references")
    fields = {name: None if x is None else arranged(x) for name, x in fields.items()}
    for index, name in enumerate(VALUES):
        if references is not None and (name == "truth" or scores.achieved is not None):
            fields[name] = references[..., index].T.reshape(*head.swept, -1)
        elif (values := getattr(head, name)) is not None:
            fields[name] = np.reshape(values, head.swept) if head.swept else values[0]
    return Study(**head._asdict() | fields, told=known)
