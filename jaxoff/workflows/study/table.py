"""A study's summaries as text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxoff.workflows.shared.result import text_table

QUANTILES = (0.05, 0.5, 0.95)


def describe(
    title: str, told: Mapping[str, str], rows: list[dict[str, Any]], measures: list[str]
) -> str:
    """Lay out the records of `Study.rows` as a table, with a key to its columns."""
    table = [
        {
            **({"behavior": row["behavior"]} if "behavior" in row else {}),
            **({"discount": f"{row['discount']:.10g}"} if "discount" in row else {}),
            "episodes": f"{row['num_episodes']:,}",
            "estimator": row["estimator"],
            **{name: _with_error(row, name) for name in measures},
            **{f"{q:.0%}": _with_error(row, f"quantile_{q:g}") for q in QUANTILES},
            "missed": f"{row['missed_share']:.1%}",
            "failed": f"{row['num_failed']:,}",
        }
        for row in rows
    ]
    scale = "\nperformance: 0 is the behavior's value, and 1 the optimum."
    return (
        f"{title}\nRewards: {told['reward']}. Start distribution: {told['initial']}.\n\n"
        f"{text_table(table)}\n\n"
        "Brackets: Monte Carlo standard error. 5%, 50%, 95%: quantiles of the estimates.\n"
        "missed: datasets that lack a pair the target uses. failed: unsolvable, and left out."
        + scale
        * ("performance" in measures)
    )


def _with_error(row: dict[str, Any], name: str) -> str:
    """Show a number down to the first digit of its standard error."""
    number, error = row[name], row[name + "_stderr"]
    if not error > 0:
        return "-" if np.isnan(number) else f"{number:.4g}"
    digits = np.floor(np.log10(max(abs(number), error))) - np.floor(np.log10(error)) + 1
    return f"{number:#.{int(np.clip(digits, 2, 10))}g} ({error:.1g})"
