"""Opens any source of rows."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxoff.data import checks
from jaxoff.logs.tables.column import Column
from jaxoff.logs.tables.files import open_files
from jaxoff.logs.tables.frames import open_frame
from jaxoff.logs.tables.table import Table

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "preserve_insertion_order": True,
}


def is_table(source: object) -> bool:
    """Tell whether this is a path or a data frame."""
    frame = hasattr(type(source), "columns") or hasattr(source, "column_names")
    return frame or isinstance(source, str | os.PathLike)


def check_source(source: object) -> None:
    """Refuse what is neither a table nor a dict of columns."""
    if not is_table(source) and not isinstance(source, Mapping):
        raise TypeError(
            "expected a path, a pandas, Polars or Arrow table, a dict of columns, or what an "
            f"adapter in jo.logs returns; got {type(source).__name__}"
        )


@contextlib.contextmanager
def open_table(
    source: Any, kind: str, wanted: Collection[str], decimal: str | None, encoding: str | None
) -> Iterator[Table]:
    """Open a source whose header names some `wanted` columns. `kind` names one that has no path."""
    import duckdb

    checks.one_of("decimal", decimal, ".", ",", None)
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else kind
    with tempfile.TemporaryDirectory(prefix="jaxoff") as folder:
        config: Any = _SETTINGS | {"temp_directory": folder}
        with duckdb.connect(config=config) as connection:
            connection.execute("SET TimeZone = 'UTC'")
            connection.execute(f"SET pandas_analyze_sample = {2**31 - 1}")
            connection.execute("SET parquet_metadata_cache = true")
            # In Jupyter without ipywidgets there is no bar, and DuckDB refuses the setting.
            with contextlib.suppress(duckdb.InvalidInputException):
                connection.execute("SET enable_progress_bar = false")
            try:
                if is_path:
                    table = open_files(connection, name, Path(folder), wanted, encoding)
                else:
                    table = open_frame(connection, source, name, Path(folder))
                yield dataclasses.replace(table, decimal=decimal)
            except duckdb.Error as error:
                cause = " ".join(str(error).split("\n\n")[0].split("Possible")[0].splitlines())
                raise ValueError(f"{name} cannot be read: {cause}") from None


def check_rows(table: Table, column: int) -> None:
    """Refuse a table without rows."""
    if not table.header or not Column(table, column, 1).size():
        raise ValueError(f"{table.name} has no rows")
