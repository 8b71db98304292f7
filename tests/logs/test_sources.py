"""Files, folders and frames of every kind, and the types that their columns have."""

import datetime
import decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxoff as jo
from tests.logs.funnel import BARE, expected, found, funnel

read = jo.logs.read


def save(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    writers = {
        "csv": lambda: table.to_csv(path, index=False),
        "parquet": lambda: table.to_parquet(path, index=False),
        "jsonl": lambda: table.to_json(path, orient="records", lines=True),
        "json": lambda: table.to_json(path, orient="records"),
        "feather": lambda: table.to_feather(path),
        "xlsx": lambda: table.to_excel(path, index=False, engine="xlsxwriter", startrow=2),
    }
    writers[path.name.split(".")[1].lower()]()
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "feather", "xlsx", "CSV"])
def test_every_format_reads_alike(suffix, tmp_path):
    table = funnel().assign(episode=lambda x: x.episode + 10**14, reward=lambda x: x.reward / 8)
    assert found(read(save(table, tmp_path / f"log.{suffix}"))) == expected(table)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_folder_or_a_pattern_is_read_in_the_order_of_its_numbers(suffix, tmp_path):
    table = funnel()[BARE]
    for part, rows in table.groupby(table.index // 11):
        save(rows[BARE[:: 1 if part % 2 else -1]], tmp_path / "parts" / f"part-{part}.{suffix}")
    for name in "_SUCCESS", f".part-0.{suffix}.crc", "README.md", f"_temporary.{suffix}":
        (tmp_path / "parts" / name).write_text("not rows")
    assert part >= 10
    for source in tmp_path / "parts", tmp_path / "**" / f"part-*.{suffix}":
        assert found(read(source, ends="terminated")) == expected(funnel())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_partitions_are_columns(suffix, tmp_path):
    table = funnel().replace({"action": {"call": "007", "mail": "a b"}})
    query = "COPY ({}) TO '{}' (FORMAT {}, PARTITION_BY action)"
    connection = duckdb.connect().register("t", table)
    connection.execute(query.format("FROM t", tmp_path / "all", suffix))
    connection.execute(
        query.format("SELECT episode, state, action, reward FROM t", tmp_path / "bare", suffix)
    )
    assert found(read(tmp_path / "all")) == expected(table)
    with pytest.raises(ValueError, match=r"column 'action'.*order is lost"):
        read(tmp_path / "bare", ends="terminated")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_ids_that_restart_in_each_file_are_not_merged(suffix, tmp_path):
    for run, rows in funnel()[BARE].groupby(funnel().episode // 20):
        save(rows.assign(episode=rows.episode % 20), tmp_path / f"run{run}.{suffix}")
    with pytest.raises(ValueError, match=r"\['filename', 'episode'\]"):
        read(tmp_path, ends="terminated")
    log = read(tmp_path, columns={"episode": ["filename", "episode"]}, ends="terminated")
    assert found(log) == expected(funnel())


def test_errors_in_a_folder_name_the_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no table"):
        read(tmp_path)
    save(funnel().query("episode < 9"), tmp_path / "a.csv")
    save(funnel().query("episode >= 9").assign(reward="lots"), tmp_path / "b.csv")
    with pytest.raises(ValueError, match=r"'reward', b.csv, row 1 \(line 2\)"):
        read(tmp_path)
    save(funnel()[["state", "action"]], tmp_path / "b.csv")
    with pytest.raises(ValueError, match=r"b.csv has the columns \['state', 'action'\]"):
        read(tmp_path)
    save(funnel(), tmp_path / "c.parquet")
    with pytest.raises(ValueError, match="Parquet and text files"):
        read(tmp_path)


def test_a_workbooks_sheet_is_found_by_its_columns_or_named(tmp_path):
    table = funnel().assign(
        step=lambda x: pd.Timestamp("2024-01-31 23:00") + pd.to_timedelta(x.step, "h")
    )
    with pd.ExcelWriter(path := tmp_path / "book.xlsx", engine="xlsxwriter") as book:
        pd.DataFrame({"About": ["the state of sales"]}).to_excel(book, sheet_name="Notes")
        table[::-1].to_excel(book, sheet_name="Q1")
        pd.DataFrame({"state": ["new"], "action": "call", "probability": 1}).to_excel(
            book, sheet_name="Rule"
        )
    assert found(log := read(path)) == found(read(f"{path}#Q1")) == expected(funnel())
    assert jo.logs.read_policies(log, [path])[1][0].probabilities.sum() == 1
    with pytest.raises(ValueError, match=r"no sheet 'Q2'; it has \['Notes'"):
        read(f"{path}#Q2")
    with pd.ExcelWriter(path, engine="xlsxwriter") as book:
        for name in "Q1", "Q2":
            table.to_excel(book, sheet_name=name)
    with pytest.raises(ValueError, match=r"sheets \['Q1', 'Q2'\]; name one"):
        read(path)


@pytest.mark.parametrize("suffix", ["xlsx", "jsonl", "feather"])
def test_a_damaged_file_is_named(suffix, tmp_path):
    (path := tmp_path / f"log.{suffix}").write_text("episode,state\n1,a\n")
    with pytest.raises(ValueError, match=f"log.{suffix} cannot be read"):
        read(path)


def test_json_keeps_text_as_text(tmp_path):
    rows = [f'{{"state": {x}, "action": "01-02-2024", "reward": 1}}' for x in ('"a"', "7", '"007"')]
    (path := tmp_path / "log.jsonl").write_text("\n".join(rows))
    log = read(path, ends="terminated")
    assert (log.states, log.actions) == (("7", "007", "a"), ("01-02-2024",))


def columns(**changes):
    return {"episode": [1, 1], "state": [0, 1], "action": [0, 0], "reward": [1.0, 2.0]} | changes


@pytest.mark.parametrize("name", ["state", "action", "reward"])
def test_a_masked_value_is_missing(name):
    with pytest.raises(ValueError, match=f"'{name}', row 1 .*missing"):
        read(columns(**{name: np.ma.masked_array([1, 0], [False, True])}), ends="terminated")


@pytest.mark.parametrize(
    ("source", "labels"),
    [
        (
            pa.table(columns(state=[decimal.Decimal("0.0000000000"), decimal.Decimal("0.5")])),
            (0, 0.5),
        ),
        (pl.DataFrame(columns()).cast({"state": pl.Int128}), (0, 1)),
        (
            pa.table(columns(state=pa.array([[0.1], [0.2]], pa.list_(pa.float32())))),
            ((0.1,), (0.2,)),
        ),
        (pd.DataFrame(columns(state=[("a", 1), ("b", 2.5)])), (("a", 1), ("b", 2.5))),
        (pd.DataFrame(columns(state=list(np.float32([[0.1, 1], [0.2, 1]])))), ((0.1, 1), (0.2, 1))),
        (columns(state=[("a", 1), ("b", 2)]), (("a", 1), ("b", 2))),
        (columns(state=np.array([[0, 1], [2, 3]])), ((0, 1), (2, 3))),
    ],
)
def test_labels_of_any_type_match_a_policy(source, labels):
    log = read(source, ends="terminated")
    wider, [policy] = jo.logs.read_policies(log, [dict.fromkeys(labels, 0)])
    assert (wider.states, policy.probabilities.tolist()) == (labels, [[1], [1]])


def test_columns_that_differ_only_in_case(tmp_path):
    table = pa.table({"Reward": [7, 8]} | columns())
    pq.write_table(table, path := tmp_path / "log.parquet")
    for source in path, table, table.to_pandas():
        assert read(source, ends="terminated").episodes.reward.tolist() == [1, 2]
        assert read(source, columns={"reward": "Reward"}, ends="terminated").episodes.reward[0] == 7


def test_a_categorical_is_read_as_its_text():
    table = pd.DataFrame(columns(reward=["1.234", "2"])).astype({"reward": "category"})
    assert read(table, decimal=",", ends="terminated").episodes.reward.tolist() == [1234, 2]


def test_unused_columns_may_hold_anything(tmp_path):
    table = pd.DataFrame(columns(day=pd.Categorical(["Mon", "Tue"]), half=np.float16([1, 2])))
    table.to_parquet(path := tmp_path / "log.parquet")
    odd = {"any": [object(), {1}], "ragged": [[1], [2, [3]]], "z": [1j, 2j], "raw": [b"\xff", b""]}
    for source in path, pa.table(table), pl.from_pandas(table), table.assign(**odd), columns(**odd):
        assert read(source, ends="terminated").episodes.reward.tolist() == [1, 2]


def test_every_kind_of_time_orders_the_rows(tmp_path):
    spans, close = [datetime.timedelta(hours=5), datetime.timedelta(0)], np.array([2, 1], "M8[ns]")
    pl.DataFrame(columns(step=spans)).write_parquet(tmp_path / "spans.parquet")
    pl.DataFrame(columns(step=close)).write_parquet(tmp_path / "close.parquet")
    zoned = pd.DataFrame(columns(step=pd.DatetimeIndex(close, tz="Asia/Tokyo")))
    if int(duckdb.__version__.split(".")[0]) > 1:  # Before, it kept microseconds of these.
        zoned.to_parquet(tmp_path / "zoned.parquet")
    frames = [
        make(columns(step=x))
        for make in (dict, pd.DataFrame, pl.DataFrame, pa.table)
        for x in (spans, close)
    ]
    days = columns(step=np.array(["2024-02-01", "2024-01-31"], "M8[D]"))
    for source in *tmp_path.iterdir(), *frames, zoned, pl.from_pandas(zoned), days:
        assert read(source, ends="terminated").episodes.state.tolist() == [1, 0]
