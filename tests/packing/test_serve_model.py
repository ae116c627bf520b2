"""`envelopes serve MODEL`, with and without `--watch`."""

import io
import json
import re
import shlex
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import requests
from packing.tools import envelopes, succeeds
from PIL import Image
from support.gateway import gateway, survivors
from support.rig import wait_for

from envelopes import Schema, TensorHandler
from envelopes._server.run.progress import example_call
from envelopes.testing import LocalModel

SAYS = """import envelopes
from words import WORD

class Says(envelopes.TensorHandler):
    def predict(self, inputs):
        return {"said": [WORD + "%s"] * len(inputs["x"])}
"""
REQUEST = {"inputs": [{"name": "x", "shape": [1], "datatype": "INT64", "data": [1]}]}


@pytest.fixture(autouse=True)
def _in_folder_with_a_handler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("says.py").write_text(SAYS % "!")
    Path("words.py").write_text("WORD = 'one'")


def said(server):
    response = requests.post(f"{server.url}/v2/models/says/infer", json=REQUEST, timeout=20)
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]["data"][0]


@pytest.mark.server
def test_edits_go_live_and_mistakes_do_not(tmp_path):
    (tmp_path / "tmp").mkdir()
    Path("x.json").write_text(json.dumps(REQUEST))
    flags = [tmp_path / "says.py", "--watch", "--sample-input", tmp_path / "x.json"]
    with gateway(None, *flags, environment={"TMPDIR": str(tmp_path / "tmp")}) as server:

        def edit(file, text, then):
            Path(file).write_text(text)
            wait_for(then, 60, server.output)

        edit("says.py", SAYS % "?", lambda: said(server) == "one?")
        edit("words.py", "from more import WORD", lambda: "No module named 'more' (words.py" in server.output())
        assert said(server) == "one?"
        edit("more.py", "WORD = 2", lambda: "the sample failed: TypeError" in server.output())
        hanging = f"import time; open({str(tmp_path / 'hangs')!r}, 'w'); time.sleep(600)"
        edit("more.py", hanging, Path("hangs").exists)
        assert said(server) == "one?"
        edit("more.py", "WORD = 'two'", lambda: said(server) == "two?")
        Path("hangs").unlink()
        edit("more.py", hanging, Path("hangs").exists)
        family = server.family()
    assert server.process.returncode == 0
    assert not survivors(family)
    assert not list(tmp_path.glob("tmp/envelopes*"))
    assert not Path("model_store").exists()


@pytest.mark.server
def test_an_archive_is_served_as_it_is_and_its_try_line_works(tmp_path):
    np.save("x.npy", np.ones((1, 3, 224, 224), np.float32))
    succeeds("pack", "says.py", "--sample-input", "x=x.npy")
    with gateway(None, tmp_path / "model_store/says.mar") as server:
        line = wait_for(lambda: re.search("Try:\n +(.*)", server.output()))[1]
        answer = subprocess.run(line, shell=True, capture_output=True, check=True).stdout
    assert json.loads(answer)["outputs"][0]["data"] == ["one!"]
    assert not Path(shlex.split(line)[-1].removeprefix("@")).exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--model-store", ".", "--batch-size", 2], "--batch-size is for packing a MODEL"),
        (["says.py", "--model-store", "."], "only one of them"),
        (["store/m.mar", "--name", "other"], "--name cannot change it"),
        (["store/m.mar"], "store/m.mar is not a model archive"),
        (["store"], "run: envelopes serve --model-store store"),
        (["absent.pt2"], "there is no file or folder"),
        (["words.py"], "words.py has no handler"),
    ],
)
def test_a_mistake_ends_the_command(arguments, expected):
    Path("store").mkdir()
    Path("store/m.mar").write_text("cut short")
    result = envelopes("serve", *arguments, "--http-port", 0)
    assert result.returncode == 1
    assert expected in result.stderr.splitlines()[-1]


def bytes_input(name):
    return Schema([{"name": name, "datatype": "BYTES", "shape": [-1]}])


@pytest.mark.parametrize(
    ("schema", "read", "expected"),
    [
        (Schema.from_samples("it's $(reboot) `x`\n"), bytes.decode, "it's $(reboot) `x`\n"),
        (bytes_input("image"), lambda file: Image.open(io.BytesIO(file)).convert("RGB").width, 8),
        (bytes_input("audio"), lambda file: wave.open(io.BytesIO(file)).getnchannels(), 1),  # noqa: SIM115
        (Schema([{"name": "x", "datatype": "FP16", "shape": [-1, 3, 224, 224]}]), np.size, 3 * 224 * 224),
    ],
    ids=["text", "image", "audio", "tensor"],
)
def test_the_try_line_suits_the_model(schema, read, expected):
    class Reader(TensorHandler):
        def predict(self, inputs):
            return [read(next(iter(inputs.values()))[0])]

    Reader.schema = schema
    _, address, _, body = shlex.split(example_call("http://h", "a b", schema))
    assert address == "http://h/v2/models/a%20b/infer"
    reply = LocalModel(Reader).send(Path(body[1:]).read_bytes() if body.startswith("@") else body)
    assert reply.json()["outputs"][0]["data"] == [expected]
