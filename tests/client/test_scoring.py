"""`envelopes infer` on tables and folders."""

import datetime
import json
import os
import pty
import signal
import subprocess
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas
import pytest
from click.testing import CliRunner
from support.rig import SCRIPTS, wait_for

from envelopes._cli.infer import infer

pytestmark = pytest.mark.server

IDS = ["007", "=1+1", 'a,"b"\nc', "", " NA ", *map(str, range(95))]
TABLE = pandas.DataFrame({"id": IDS, "x": range(100)})


@pytest.fixture
def run(native, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(line, status=0):
        result = CliRunner().invoke(infer, [*line.split(), "--url", native], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def count_to(rows, path="in.csv"):
    Path(path).write_text(
        "".join(f"{n}\n" for n in range(rows)).replace("0", " 0", 1)
    )  # a bare 0 may be pandas' header


@pytest.mark.parametrize("source", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("target", ["csv", "jsonl", "parquet", "json", "npz"])
def test_rows_keep_their_order_and_their_ids(run, source, target):
    TABLE.to_csv("in.csv", sep=";", encoding="utf-16")
    TABLE.to_json("in.jsonl", orient="records", lines=True)
    TABLE.set_axis([f"r{n}" for n in range(100)]).to_parquet("in.parquet")
    run(f"twice in.{source} --keep id --chunk-rows 7 -p sleep=0.003 -o out.{target}")
    found = {
        "csv": lambda path: pandas.read_csv(path, dtype={"id": str}, keep_default_na=False),
        "jsonl": lambda path: pandas.DataFrame(map(json.loads, path.read_text().splitlines())),
        "parquet": pandas.read_parquet,
        "json": lambda path: json.loads(path.read_text()),
        "npz": np.load,
    }[target](Path(f"out.{target}"))
    is_new_to_csv = target == "csv" and source != "csv"
    ids = [f"'{one}" if is_new_to_csv and one == "=1+1" else one for one in IDS]
    assert {name: list(found[name]) for name in found} == {"id": ids, "y": list(range(0, 200, 2))}


def test_kept_values_stay_as_they_were(run):
    Path("in.jsonl").write_text(
        '{"x":1,"k":1.10}\n\n{"x":2,"k":[123456789012345678901234567890,1e400]}\n{"x":3,"k":null}'
    )
    run("twice in.jsonl --keep k --keep x -o out.jsonl")
    assert Path("out.jsonl").read_text().split() == [
        '{"k":1.10,"x":1,"y":2}',
        '{"k":[123456789012345678901234567890,1e400],"x":2,"y":4}',
        '{"k":null,"x":3,"y":6}',
    ]
    table = pandas.DataFrame(
        {"day": [datetime.date(2020, 1, 2), None], "n": np.float32([1.1, 2]), "x": [Decimal(1), Decimal(2)]}
    )
    table.to_parquet("in.parquet")
    run("twice in.parquet --keep day --keep n -o out.parquet")
    pandas.testing.assert_frame_equal(pandas.read_parquet("out.parquet")[["day", "n"]], table[["day", "n"]])
    run("twice in.parquet --keep day --keep n -o out.csv")
    assert Path("out.csv").read_text() == "day,n,y\n2020-01-02,1.1,2\n,2.0,4\n"


def test_a_matrix_is_the_columns_that_are_not_kept(run):
    table = pandas.DataFrame({"0": [1, 3], "id": ["p", "q"], "1": [2.5, None]})
    table.to_csv("in.csv", index=False)
    table.to_parquet("in.parquet")
    pandas.DataFrame({"id": ["p", "q"], "x": [[1, 2.5], [3, None]]}).to_parquet("lists.parquet")
    for arguments in ("matrix in.csv", "matrix in.parquet", "matrix lists.parquet", "any x=in.parquet", "any in.csv"):
        run(f"{arguments} --keep id -o out.csv")
        assert Path("out.csv").read_text() == "id,y[0],y[1]\np,2.0,5.0\nq,6.0,nan\n"


def test_a_models_only_text_is_the_column_that_is_not_kept(run):
    table = pandas.DataFrame({"id": ["007", "8"], "review": ['Good, "very"\ngood', "NA"]})
    table.to_csv("in.csv")
    table.to_csv("in.tsv", sep="\t", index=False)
    table.to_parquet("in.parquet")
    for path in ("in.csv", "in.tsv", "in.parquet"):
        assert json.loads(run(f"sizes {path} --keep id")) == {"id": ["007", "8"], "size": [17, 2]}


def test_a_first_row_that_may_be_a_header_is_settled_by_the_user(run):
    Path("in.csv").write_text('review\n"Hi, you!"\nNA\n')
    assert "--csv-header" in run("sizes in.csv", 1)
    for more in ("", "--chunk-rows 2"):
        assert json.loads(run(f"sizes in.csv --csv-header present {more}")) == {"size": [8, 2]}
        assert json.loads(run(f"sizes in.csv --csv-header absent {more}")) == {"size": [6, 8, 2]}
    assert "is for a .csv" in run("sizes --text a --csv-header absent", 1)


def test_a_large_file_goes_in_chunks_unasked(run):
    count_to(120_000)
    assert "refused" not in run("twice in.csv -p most=10000 -o out.npy")
    assert np.array_equal(np.load("out.npy"), np.arange(120_000) * 2)


def test_a_model_that_needs_all_rows_at_once_gets_them(run):
    count_to(120_001)
    assert json.loads(run("twice in.csv -p answer=share"))["y"][60_000] == 0.5
    assert "depends on the rows sent with it" in run("twice in.csv -p answer=share --concurrency 2", 1)
    count_to(120_000)
    assert json.loads(run("twice in.csv -p answer=total")) == {"y": [sum(range(120_000))]}
    assert "not one answer for each row" in run("twice in.csv -p answer=total --chunk-rows 10", 1)


def test_chunks_shrink_to_what_the_model_can_hold(run):
    count_to(500)
    assert "went in chunks" in run("twice in.csv -p most=20 -o out.npy")
    assert np.load("out.npy").tolist() == list(range(0, 1000, 2))
    assert "as small as 16 rows" in run("twice in.csv -p most=20 --chunk-rows 64 -o out.npy")


def test_a_list_of_objects_has_a_row_for_each(run):
    count_to(5)
    assert json.loads(run("twice in.csv -p answer=objects --chunk-rows 2")) == {
        "output-0": [{"n": n} for n in range(5)]
    }


def test_a_small_files_list_of_objects_has_a_line_for_each(run):
    count_to(2)
    run("twice in.csv -p answer=objects -o out.jsonl")
    assert Path("out.jsonl").read_text().split() == ['{"output-0":{"n":0}}', '{"output-0":{"n":1}}']


def test_a_v2_files_choice_of_outputs_is_sent(run):
    inputs = [{"name": name, "shape": [1], "datatype": "INT64", "data": [1]} for name in "ab"]
    Path("in.json").write_text(json.dumps({"inputs": inputs, "outputs": [{"name": "b"}]}))
    assert json.loads(run("any in.json")) == {"b": [1]}


@pytest.mark.parametrize("path", ["in.csv", "in.jsonl"])
def test_with_no_schema_a_late_float_makes_floats_of_all(run, path):
    Path(path).write_text("1\n" * 150_000 + "0.5\n")
    run(f"any {path} -o out.npy")
    assert (np.load("out.npy").dtype, np.load("out.npy").sum()) == (np.float32, 300_001)


def test_a_folder_is_scored_by_its_files(run):
    for name, size in {
        "b.JPG": 2,
        "a/z.png": 1,
        "a.png": 3,
        ".hidden.png": 4,
        ".git/c.png": 5,
        "labels.txt": 6,
    }.items():
        Path("photos", name).parent.mkdir(exist_ok=True)
        Path("photos", name).write_bytes(b"\xff" * size)
    assert "labels.txt" in run("sizes photos -o out.csv")
    assert Path("out.csv").read_text() == "file,size\na.png,3\na/z.png,1\nb.JPG,2\n"
    Path("photos/a/z.png").write_bytes(b"")
    assert "photos: a/z.png: the server answered 400: that is no picture" in run("sizes photos", 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("twice in.csv -p poison=777", "in.csv: row 778: the server answered 400: that is poison"),
        ("twice ids.csv --keep id -p poison=777", "ids.csv: row 779: "),
        ("twice in.parquet -p poison=3", "in.parquet: row 4: "),
        ("twice bad.csv --chunk-rows 300", "bad.csv: row 1001, column 1"),
        ("twice bad.jsonl", "bad.jsonl: row 1001: the body is not valid JSON"),
        ("matrix ragged.jsonl", "row 3 has other names, shapes or kinds of value than row 1"),
        ("twice gap.parquet", "gap.parquet: row 2: "),
        ("twice bad.parquet", "bad.parquet: it is not Parquet"),
        ("twice latin.csv", "latin.csv: line 2 is not UTF-8"),
        ("shop ids.csv --keep id", "lacks column"),
        ("twice ids.csv", "column 'id' is unknown; the columns are ['x']; --keep"),
        ("twice in.csv --keep id", "no header"),
        ("twice in.parquet --keep shoe", "no column 'shoe'"),
        ("twice ids.csv --keep id --keep x -p answer=echo", "has the name of one of the model's outputs"),
        ("twice in.csv -p answer=wide --chunk-rows 600", "at first, and are"),
        ("twice in.csv in.csv --keep id", "need one CSV"),
        ("absent ids.csv", "answered 404: model 'absent' is not found"),
        ("twice .", "the folder has no images"),
        ("sizes ids.csv", "the model takes one column of texts"),
        ("sizes ids.csv ids.csv", "the model takes one column of texts"),
        ("any own.json", "its answer is no table; save it as .json"),
        ("twice in.csv -p stall=1.2 --timeout 1", "send the file in parts with --chunk-rows"),
    ],
)
def test_a_fault_is_named_and_leaves_the_old_file(run, line, words):
    count_to(1000)
    Path("ids.csv").write_text("id,x\n" + "".join(f"a,{n}\n" for n in range(1000)))
    for name in ("bad.csv", "bad.jsonl", "bad.parquet"):
        Path(name).write_text(Path("in.csv").read_text() + "two\n")
    Path("ragged.jsonl").write_text("[1,2]\n\n[1]\n")
    Path("own.json").write_text('{"question": "why?"}')
    Path("latin.csv").write_bytes(b"1\n\xe9\n")
    TABLE[["x"]].to_parquet("in.parquet")
    pandas.DataFrame({"x": [1, None]}).to_parquet("gap.parquet")
    Path("out.csv").write_text("old")
    before = sorted(os.listdir())
    assert words in run(f"{line} -o out.csv", 1)
    assert (sorted(os.listdir()), Path("out.csv").read_text()) == (before, "old")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_whole(native, tmp_path, number):
    count_to(50_000, tmp_path / "in.csv")
    line = f"infer twice in.csv --chunk-rows 5 -p sleep=0.02 -o out.csv --url {native}"
    screen, terminal = pty.openpty()
    with subprocess.Popen([SCRIPTS / "envelopes", *line.split()], cwd=tmp_path, stderr=terminal) as process:
        shown = bytearray()
        wait_for(lambda: shown.extend(os.read(screen, 4096)) or b"10/50000" in shown)
        process.send_signal(number)
    os.close(screen), os.close(terminal)
    left = [path.suffix for path in tmp_path.iterdir() if path.name != "in.csv"]
    assert (process.returncode != 0, left) == (True, [".partial"] if number == signal.SIGKILL else [])
