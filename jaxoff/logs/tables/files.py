"""Opens a file, a folder or a pattern of files."""

import csv
import dataclasses
import glob
import io
import re
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jaxoff.extras import require_extra
from jaxoff.logs.tables import text
from jaxoff.logs.tables.frames import open_frame
from jaxoff.logs.tables.table import Table, from_source

FILENAME = "filename"
_SUFFIXES = {
    "text": (".csv", ".tsv"),
    "Parquet": (".parquet", ".pq"),
    "JSON": (".jsonl", ".ndjson", ".json"),
    "Feather": (".feather", ".arrow", ".ipc"),
    "Excel": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
}


def open_files(
    connection: Any, name: str, folder: Path, wanted: Collection[str], encoding: str | None
) -> Table:
    """Open what a path names. `folder` is for temporary files."""
    path, sheet = with_sheet(name)
    root, paths = list_files(path)
    if all(x.is_file() and not x.stat().st_size for x in paths):
        raise ValueError(f"{name} is empty")
    formats = sorted(set(map(_format, paths)))
    if len(paths) > 1 and formats not in (["text"], ["Parquet"], ["JSON"]):
        raise ValueError(
            f"{name} holds {' and '.join(formats)} files, and only CSV, Parquet or JSON files of "
            "one kind are read together; choose them with a pattern such as *.csv"
        )
    if formats == ["Excel"]:
        return _open_workbook(connection, name, paths[0], sheet, folder, wanted)
    if formats == ["Feather"]:
        try:
            frame = require_extra("pyarrow.feather", "feather").read_table(paths[0])
        except ValueError as error:
            raise ValueError(f"{name} cannot be read: {error}") from None
        return open_frame(connection, frame, name, folder)
    constants = [{} if path.is_file() else _constants(x, root, len(paths)) for x in paths]
    if len({tuple(x) for x in constants}) > 1:
        raise ValueError(f"the files of {name} do not all lie in folders with the same keys")
    if formats == ["text"]:
        names = [name] if len(paths) == 1 else [str(x.relative_to(root)) for x in paths]
        bodies = [
            text.copy_body(shown, x, folder / f"rows{i}.csv", wanted, encoding)
            for i, (shown, x) in enumerate(zip(names, paths, strict=True))
        ]
        table = text.load_text(connection, name, bodies, constants)
    else:
        table = _open_typed(connection, name, paths, formats[0], list(constants[0]))
    keys = [i for i, x in enumerate(table.header) if x in constants[0] and x != FILENAME]
    return dataclasses.replace(table, partitions=keys, untyped={*table.untyped, *keys})


def with_sheet(name: str) -> tuple[Path, str | None]:
    """Split a name such as book.xlsx#Q2 into its path and its sheet, if it has one."""
    path = Path(name).expanduser()
    book, mark, sheet = str(path).rpartition("#")
    if mark and not path.exists() and _named_format(Path(book)) == "Excel":
        return Path(book), sheet
    return path, None


def list_files(path: Path) -> tuple[Path, list[Path]]:
    """Return the files that a path names, with part-2 before part-10, and a folder above them."""
    if path.exists() and not path.is_dir():
        return path.parent, [path]
    root = next(x for x in (path, *path.parents) if x.is_dir())
    if path.is_dir():
        found = [x for x in path.rglob("*") if _named_format(x) or _format(x) == "Parquet"]
    else:
        found = list(root.glob(str(path.relative_to(root))))
    # Spark and editors leave files of their own, such as _SUCCESS and .part-0.crc.
    hidden = re.compile(r"(^|/)[._][^=/]*(/|$)")
    found = [x for x in found if x.is_file() and not hidden.search(x.relative_to(root).as_posix())]
    if not found:
        problem = "holds no table" if path.is_dir() else "names no file on this computer"
        raise FileNotFoundError(f"{path} {problem}")
    return root, sorted(found, key=lambda x: re.sub("[0-9]+", lambda n: n[0].zfill(20), str(x)))


def _named_format(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return next((kind for kind, ends in _SUFFIXES.items() if name.endswith(ends)), None)


def _format(path: Path) -> str:
    if path.is_file():  # A pipe can be read only once.
        with path.open("rb") as file:
            if file.read(4) == b"PAR1":
                return "Parquet"
    return _named_format(path) or "text"


def _constants(path: Path, root: Path, num_files: int) -> dict[str, Any]:
    """Return the columns that a file's path holds: folders such as region=north, or its name."""
    folders = [x.partition("=") for x in path.relative_to(root).parts[:-1] if "=" in x]
    values: dict[str, Any] = {key: urllib.parse.unquote(value) for key, _, value in folders}
    values = {key: None if x == "__HIVE_DEFAULT_PARTITION__" else x for key, x in values.items()}
    return values or ({FILENAME: str(path.relative_to(root))} if num_files > 1 else {})


def _open_typed(
    connection: Any, name: str, paths: Sequence[Path], kind: str, constants: Collection[str]
) -> Table:
    files = [glob.escape(str(x.resolve())) for x in paths]
    connection.execute("SET VARIABLE files = $1", [files])
    partitioned = bool(set(constants) - {FILENAME})
    options = f"union_by_name = {len(files) > 1}, hive_partitioning = {partitioned}"
    options += ", hive_types_autocast = false" * partitioned
    if kind == "JSON":  # Without formats, DuckDB would guess the order of day and month.
        options += ", sample_size = -1, dateformat = '%Y-%m-%d', timestampformat = '%Y-%m-%d'"
    query = f"FROM read_{kind}(getvariable('files'), {options}, filename = {{}})"
    relation = connection.sql(query.format(False))
    if FILENAME in constants and FILENAME not in map(str.lower, relation.columns):
        relation = connection.sql(query.format(True))
    header = relation.columns
    if kind == "JSON":
        relation.create("source")
        return from_source(connection, name)
    relation.create_view("source")
    if any(re.search("_[0-9]+$", x) for x in header):
        # DuckDB renames the second of two columns that differ only in case.
        query = "SELECT name FROM parquet_schema($1)"
        own = {x for (x,) in connection.execute(query, [files[0]]).fetchall()}
        header = [x if x in own or x.rpartition("_")[0] not in own else x.rpartition("_")[0]
                  for x in header]  # fmt: skip
    return from_source(connection, name, header=header)


def _open_workbook(
    connection: Any, name: str, path: Path, sheet: str | None, folder: Path, wanted: Collection[str]
) -> Table:
    """Read a sheet as if it had been saved as CSV: the one named, or the one with the columns."""
    calamine = require_extra("python_calamine", "excel")
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            if sheet not in (None, *book.sheet_names):
                raise ValueError(f"{path} has no sheet {sheet!r}; it has {book.sheet_names}")
            sheets = {
                x: _as_csv(book.get_sheet_by_name(x, load_merged_cells=False))
                for x in ([sheet] if sheet else book.sheet_names)
            }
    except calamine.CalamineError as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    heads = {x: rows.split("\n", text.HEADER_WITHIN)[:-1] for x, rows in sheets.items()}
    matches = {x: text.find_header(lines, wanted).matches for x, lines in heads.items()}
    best = [x for x in matches if matches[x] == max(matches.values())]
    if len(best) > 1 and matches[best[0]]:
        raise ValueError(
            f"{name} has the columns in the sheets {best}; name one, as in {name}#{best[0]}"
        )
    (saved := folder / "sheet.csv").write_text(sheets[best[0]], encoding="utf-8", newline="")
    body = text.copy_body(name, saved, folder / "rows.csv", wanted, "utf-8")
    return text.load_text(connection, name, [body], [{}])


def _as_csv(sheet: Any) -> str:
    # A workbook stores every number as a float, which keeps 15 digits of an id.
    def cell(x: Any) -> Any:
        return x if not isinstance(x, float) or x % 1 else int(x) if abs(x) < 1e15 else f"{x:.14E}"

    rows = sheet.to_python(skip_empty_area=False)
    csv.writer(out := io.StringIO()).writerows(map(cell, row) for row in rows)
    return out.getvalue()
