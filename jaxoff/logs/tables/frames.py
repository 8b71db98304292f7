"""Shows DuckDB the columns of a data frame one at a time, since unused ones may hold anything."""

import glob
import itertools
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.logs.labels import plain
from jaxoff.logs.tables.table import Stored, Table, from_source

_names = itertools.count()


def open_frame(connection: Any, frame: Any, name: str, folder: Path) -> Table:
    """Open a pandas, Polars, Arrow or DuckDB table, or a dict of columns."""
    frame = frame.collect() if hasattr(type(frame), "collect") else frame
    # DuckDB's own relation belongs to another connection.
    frame = frame.fetchnumpy() if hasattr(type(frame), "fetchnumpy") else frame

    def registered(column: Any) -> Stored:
        connection.register(view := f"frame{next(_names)}", column)
        return Stored(f"FROM {view}", str(connection.view(view).types[0]))

    def table(header: Any, select: Callable[[int, int | None], Stored]) -> Table:
        return Table(connection, name, list(map(str, header)), select)

    if isinstance(frame, Mapping):
        columns = _equally_long(frame)
        return table(frame, lambda i, limit: _from_array(registered, _array(columns[i], limit)))
    if hasattr(frame, "iloc"):
        index = [x for x in frame.index.names if x is not None and x not in frame]
        frame = frame.reset_index(index) if index else frame
        return table(
            frame.columns, lambda i, limit: _from_series(registered, frame.iloc[:limit, i])
        )
    if type(frame).__module__.startswith("polars"):
        return table(
            frame.columns, lambda i, limit: _from_polars(connection, frame[:limit, i], folder)
        )
    if hasattr(frame, "rename_columns") and hasattr(frame, "slice"):
        return table(
            frame.column_names, lambda i, limit: _from_arrow(registered, frame.slice(0, limit), i)
        )
    connection.register("source", frame)
    return from_source(connection, name)


def _equally_long(columns: Mapping[str, Any]) -> list[Any]:
    sizes = {name: len(x) if isinstance(x, Sized) and not isinstance(x, str) else None
             for name, x in columns.items()}  # fmt: skip
    if len(set(sizes.values())) != 1 or None in sizes.values():
        raise ValueError(
            f"columns must be sequences that are equally long, got the lengths {sizes}"
        )
    return list(columns.values())


def _array(column: Any, limit: int | None) -> np.ndarray:
    if hasattr(column, "__array__"):
        return np.asanyarray(column)[:limit]
    objects = np.fromiter(itertools.islice(column, limit), object)
    # Among text, NumPy would turn a missing value into the label "nan".
    text = any(isinstance(x, str | tuple | list | np.ndarray) for x in objects)
    typed = objects if text else np.array(objects.tolist())
    # It would also round integers of more than 63 bits to floats.
    return objects if typed.dtype.kind == "f" and all(type(x) is int for x in objects) else typed


def _from_array(registered: Callable[[Any], Stored], values: np.ndarray) -> Stored:
    missing: Any = np.ma.getmask(values)
    values = np.ma.getdata(values)
    if values.ndim > 1:
        rows = values.reshape(len(values), -1)
        missing = np.broadcast_to(missing, values.shape).reshape(rows.shape).any(axis=1)
        values = np.fromiter(rows, object)
    if values.dtype.kind in "mM":  # A duration orders rows as the time so long after 1970 does.
        unit = "ns" if np.datetime_data(values.dtype)[0] == "ns" else "us"
        values = values.astype(f"{values.dtype.kind}8[{unit}]").view(f"M8[{unit}]")
    elif values.dtype.kind == "U":
        values = values.astype(object)
    elif values.dtype == np.float16:
        values = values.astype(np.float32)
    if missing.any():
        blank = {"f": np.nan, "M": np.datetime64("NaT", "s")}.get(values.dtype.kind)
        values = np.where(missing, np.array(blank, None if blank is None else values.dtype), values)
    if values.dtype != object or not {tuple, list, dict, np.ndarray} & set(map(type, values)):
        return registered({"x": values if values.strides == (values.itemsize,) else values.copy()})
    found: dict[Any, int] = {}
    codes = [
        -1 if x is None or x != x else found.setdefault(x, len(found)) for x in map(plain, values)
    ]
    return registered({"x": np.array(codes, np.int32)})._replace(labels=list(found))


def _from_series(registered: Callable[[Any], Stored], series: Any) -> Stored:
    """Show a pandas column, with bins as text and periods as their starts."""
    if series.dtype.name == "category":
        kind = series.cat.categories.dtype
        if kind.name.startswith("interval"):
            series = series.cat.rename_categories(str)
        elif kind.kind != "O" or series.cat.categories.inferred_type != "string":
            series = series.astype(object if series.hasnans else kind)
    if series.dtype.name.startswith("period"):
        series = series.dt.start_time
    if getattr(series.dtype, "tz", None) is not None:
        series = series.dt.tz_convert(None)
    if isinstance(series.dtype, np.dtype):
        values = series.to_numpy()
        missing = series.isna().to_numpy() if values.dtype == object else np.ma.nomask
        return _from_array(registered, np.ma.masked_array(values, missing))
    return registered(series.reset_index(drop=True).to_frame("x"))


def _from_polars(connection: Any, series: Any, folder: Path) -> Stored:
    """DuckDB needs pyarrow to read Polars' memory, and Polars does not bring it along."""
    import polars as pl

    if series.dtype in (pl.Duration, pl.Datetime, pl.Time):
        series = series.to_physical().cast(pl.Datetime(getattr(series.dtype, "time_unit", "ns")))
    elif series.dtype == pl.Int128:
        series = series.cast(pl.Decimal(38, 0))
    path = folder / (view := f"column{next(_names)}")
    series.to_frame("x").write_parquet(path, compression="uncompressed")
    relation = connection.read_parquet(glob.escape(str(path)), hive_partitioning=False)
    relation.create_view(view)
    return Stored(f"FROM {view}", str(relation.types[0]))


def _from_arrow(registered: Callable[[Any], Stored], frame: Any, column: int) -> Stored:
    import pyarrow as pa

    values = frame.column(column)
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    elif pa.types.is_duration(values.type) or pa.types.is_timestamp(values.type):
        values = values.cast(pa.int64()).cast(pa.timestamp(values.type.unit))
    return registered(pa.table({"x": values}))
