"""Opens a file or a data frame in DuckDB."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.data import checks
from jaxoff.logs.table import Table
from jaxoff.logs.text import Body, copy_body, folded

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "preserve_insertion_order": True,
}
# Trimming by a set of characters is slow, so only cells with a tab pay for it.
_TRIMMED = r"nullif(if(contains({0}, chr(9)), trim({0}, e' \t'), trim({0})), '')"


def is_table(source: object) -> bool:
    """Tell whether this is a path or a data frame."""
    frame = hasattr(type(source), "columns") or hasattr(source, "column_names")
    return frame or isinstance(source, str | os.PathLike)


@contextlib.contextmanager
def open_table(
    source: Any, kind: str, wanted: Collection[str], decimal: str | None, encoding: str | None
) -> Iterator[Table]:
    """Open the `wanted` columns of a source. `kind` names it in errors if it has no path."""
    import duckdb

    checks.one_of("decimal", decimal, ".", ",", None)
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else kind
    with tempfile.TemporaryDirectory(prefix="jaxoff") as folder:
        config: Any = _SETTINGS | {"temp_directory": folder}
        with duckdb.connect(config=config) as connection:
            connection.execute("SET TimeZone = 'UTC'")
            # In Jupyter without ipywidgets there is no bar, and DuckDB refuses the setting.
            with contextlib.suppress(duckdb.InvalidInputException):
                connection.execute("SET enable_progress_bar = false")
            body = None
            try:
                if not is_path:
                    header = _register_frame(connection, source, wanted, Path(folder))
                elif _is_parquet(path := Path(source).expanduser()):
                    header = _register_parquet(connection, path)
                else:
                    body = copy_body(path, Path(folder, "rows.csv"), wanted, encoding)
                    header = _load_text(connection, body, wanted, name)
                yield Table(connection, name, header, body, decimal)
            except duckdb.Error as error:
                cause = " ".join(str(error).split("\n\n")[0].split("Possible")[0].splitlines())
                raise ValueError(f"{name} cannot be read: {cause}") from None


def _is_parquet(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _register_parquet(connection: Any, path: Path) -> list[str]:
    relation = connection.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False)
    relation.create_view("source")
    return relation.columns


def _register_frame(
    connection: Any, frame: Any, wanted: Collection[str], folder: Path
) -> list[str]:
    """Register a frame, and return its columns' names.

    Columns that are not wanted may hold anything, so DuckDB is not shown them.
    """
    frame = frame.collect() if hasattr(type(frame), "collect") else frame
    keys = set(map(folded, wanted))
    if isinstance(frame, Mapping):
        header = list(frame)
        connection.register("source", _from_lists(frame))
    elif hasattr(frame, "iloc"):
        index = [name for name in frame.index.names if name is not None and name not in frame]
        frame = frame.reset_index(index) if index else frame
        header = list(frame.columns)
        columns = {
            f"c{i}": _from_series(frame.iloc[:, i]) if folded(name) in keys else False
            for i, name in enumerate(header)
        }
        connection.execute(f"SET pandas_analyze_sample = {max(len(frame), 1)}")
        connection.register("source", type(frame)(columns, index=range(len(frame))))
    elif hasattr(frame, "with_columns"):
        import polars as pl

        # DuckDB needs pyarrow to read Polars' memory, and Polars does not bring it along.
        header, path = frame.columns, folder / "rows.parquet"
        blanks = {name: pl.lit(False) for name in header if folded(name) not in keys}
        frame.with_columns(**blanks).write_parquet(path, compression="uncompressed")
        _register_parquet(connection, path)
    else:
        header = frame.column_names if hasattr(frame, "column_names") else frame.columns
        connection.register("source", frame)
    return list(map(str, header))


def _from_lists(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    shapes = {name: np.shape(column) for name, column in columns.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise ValueError(f"columns must be flat and equally long, got the shapes {shapes}")
    arrays = {}
    for i, column in enumerate(columns.values()):
        array = np.ascontiguousarray(column)
        # Among text, NumPy would turn a missing value into the label "nan".
        arrays[f"c{i}"] = np.array(column, object) if array.dtype.kind == "U" else array
    return arrays


def _from_series(series: Any) -> Any:
    """Return a pandas column's values, with bins as text and periods as their starts."""
    if series.dtype.name.startswith("period"):
        return series.dt.start_time.array
    bins = series.dtype.name == "category" and series.cat.categories.dtype.name.startswith(
        "interval"
    )
    return (series.cat.rename_categories(str) if bins else series).array


def _load_text(connection: Any, body: Body, wanted: Collection[str], name: str) -> list[str]:
    if not body.header:
        raise ValueError(f"{name} is empty")
    keys, width = set(map(folded, wanted)), len(body.header)
    # One more column shows a row with too many cells, as an unquoted decimal comma makes.
    cells = [_TRIMMED.format(f"c{i}") for i in range(width + 1)]
    used = [folded(column) in keys for column in body.header] + [True]
    selected = ", ".join(f"{cells[i] if x else 'NULL'} AS c{i}" for i, x in enumerate(used))
    types = ", ".join(f"c{i}: 'VARCHAR'" for i in range(width + 1))
    connection.execute(
        f"""CREATE TABLE source AS SELECT {selected} FROM read_csv(
            $path, delim = $separator, columns = {{{types}}}, quote = '"', escape = '"',
            header = false, auto_detect = false, null_padding = true, parallel = false
        ) WHERE coalesce({", ".join(cells)}) IS NOT NULL""",
        {"path": glob.escape(str(body.path)), "separator": body.separator},
    )
    query = f"SELECT min(rowid) FILTER (c{width} NOTNULL), count(*) - 1 FROM source"
    too_long, last = connection.execute(query).fetchone()
    if too_long is None:
        raise ValueError(f"{name}, line {body.line(max(last, 0))}: a quote is never closed")
    if too_long < last:
        raise ValueError(
            f"{name}, line {body.line(too_long)}: there are more cells than in the header"
        )
    connection.execute(f"DELETE FROM source WHERE rowid = {last}")
    return body.header
