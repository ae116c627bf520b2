"""`envelopes infer` and `envelopes inspect`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from packing.tools import envelopes, fails, succeeds
from support.manual import blocks
from support.rig import free_ports

pytestmark = pytest.mark.server

X, WEIGHTS = [[1, 2, 3]], [[1, 2, 1]]
ANSWER = {"scores": [[1, 4, 3]], "best": [1]}


@pytest.fixture(autouse=True)
def _among_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.float64(X))
    np.save("weights.npy", np.float32(WEIGHTS))
    np.savez("both.npz", weights=WEIGHTS, x=X)
    tensors = [
        {"name": name, "shape": [1, 3], "datatype": "FP32", "data": data}
        for name, data in [("x", X), ("weights", WEIGHTS)]
    ]
    for name, body in {
        "my x.CSV": b"\xef\xbb\xbf1;2;3\r\n\r\n",
        "w=.tsv": "1\t2\t1\n".encode("utf-16"),
        "named.JSON": json.dumps({"x": X, "weights": WEIGHTS}).encode("utf-8-sig"),
        "v2.json": json.dumps({"inputs": tensors}).encode(),
        "rows.json": json.dumps({"instances": [{"x": X[0], "weights": WEIGHTS[0]}]}).encode(),
        "rows.jsonl": json.dumps({"x": X[0], "weights": WEIGHTS[0]}).encode(),
        "photo.JPG": b"\xff\xd8\xff\0",
        "note.txt": "\ufeff=né".encode(),
        "latin.txt": "né".encode("latin-1"),
        "bad.csv": b"1,2,3\n1,two,3\n",
        "bad.json": b'{"x": [1,',
        "empty.npy": b"",
    }.items():
        Path(name).write_bytes(body)


@pytest.mark.parametrize(
    "files",
    [
        ["weights.npy", "x.npy"],
        ["my x.CSV", "w=.tsv"],
        ["weights=w=.tsv", "x=x.npy"],
        ["both.npz"],
        ["named.JSON"],
        ["v2.json"],
        ["rows.json"],
        ["rows.jsonl"],
    ],
    ids=" ".join,
)
def test_each_kind_of_file_gives_the_same_answer(fronted, files):
    assert json.loads(succeeds("infer", "m", *files, "--url", fronted.url)) == ANSWER


def test_standard_input_and_several_files_for_one_input(url):
    printed = succeeds("infer", "m", "-", "both.npz", "--url", url, stdin=Path("v2.json").read_text())
    assert json.loads(printed) == {name: rows * 2 for name, rows in ANSWER.items()}


def test_answers_are_saved_by_extension(plain):
    def saved(name, *arguments):
        assert succeeds("infer", *arguments, "--url", plain.url, "-o", name) == ""
        return Path(name)

    assert {name: one.tolist() for name, one in np.load(saved("a.NPZ", "m", "both.npz")).items()} == ANSWER
    assert json.loads(saved("a.json", "m", "both.npz").read_text()) == ANSWER
    assert saved("a.csv", "m", "both.npz").read_text() == "scores[0],scores[1],scores[2],best\n1.0,4.0,3.0,1\n"
    assert np.load(saved("a.npy", "echo", "x.npy")).tolist() == X
    assert saved("a.jpg", "echo", "photo.JPG").read_bytes() == Path("photo.JPG").read_bytes()
    assert saved("b.csv", "echo", "note.txt", "--text", "b").read_text("utf-8") == "'=né\nb\n"


def test_a_row_handler_gets_text_as_str_and_its_own_json_whole(url):
    assert json.loads(succeeds("infer", "rows", "note.txt", "--url", url)) == {"input-0": ["str"]}
    assert json.loads(succeeds("infer", "rows", "-", "--url", url, stdin='{"q": "why"}')) == {"got": {"q": "why"}}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["m"], "nothing to send"),
        (["m", "absent.npy"], "there is no file absent.npy"),
        (["m", "x.npy"], "say which input this is, as in x=FILE"),
        (["m", "y=x.npy"], "input 'y' is unknown"),
        (["m", "x=bad.csv"], "bad.csv: row 2, column 2"),
        (["m", "bad.json"], "bad.json: "),
        (["m", "x=photo.JPG"], "the model expects 'x' (FP32 [-1, 3])"),
        (["m", "both.npz", "-o", "a.npy"], "save it as .npz or .json"),
        (["m", "both.npz", "-o", "absent/a.npz"], "a folder that exists"),
        (["echo", "empty.npy"], "empty.npy is empty"),
        (["echo", "latin.txt"], "save the file as UTF-8"),
        (["echo", "x.npy", "note.txt"], "do not make one batch"),
        (["echo", "x.npy", "-p", "refuse=not today"], "answered 400: not today"),
        (["echo", "x.npy", "--version", "9"], "answered 404"),
        (["echo", "x.npy", "-H", "token"], "--header 'Authorization"),
    ],
)
def test_a_mistake_is_one_line(fronted, arguments, expected):
    assert expected in fails("infer", *arguments, "--url", fronted.url)


def test_inspect_shows_a_store_as_the_manual_does(project):
    (session,) = blocks("docs/client.md", "console")
    command, _, printed = session.partition("\n")
    assert succeeds(*shlex.split(command)[2:], "m", cwd=project) == printed


def test_inspect_shows_a_server_as_it_shows_the_archive(project, plain, fronted):
    (stored,) = json.loads(succeeds("inspect", project / "store/translated.mar", "--json"))
    (direct,) = json.loads(succeeds("inspect", plain.url.removeprefix("http://"), "translated", "--json"))
    listed = {one["name"]: one for one in json.loads(succeeds("inspect", fronted.url, "--json"))}
    assert list(listed) == ["chunks", "echo", "m", "rows", "translated", "words"]
    assert stored["inputs"] == direct["inputs"] == listed["translated"]["inputs"] != []
    assert "name the model after the address" in fails("inspect", plain.url)


def test_inspect_goes_on_past_a_damaged_archive(project):
    Path("a.mar").write_text("no zip")
    Path("b.mar").write_bytes((project / "store/m.mar").read_bytes())
    result = envelopes("inspect", ".")
    assert (result.returncode, result.stdout[:5]) == (1, "m 1.0")
    assert "a.mar is not a model archive" in result.stderr
    assert "write an archive with envelopes pack" in fails("inspect", project / "model.pt2")
    assert "there is no file or folder absent.mar" in fails("inspect", "absent.mar")
    assert "check that the server runs" in fails("inspect", f"localhost:{free_ports(1)[0]}")
