"""Packing a handler, and the mistakes that can be made on the way."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from packing.tools import envelopes, fails, loaded, succeeds, tensors_of
from support.rig import SCRIPTS, stop, wait_for

from envelopes._archive import read_archive

ECHO = "def handle(rows, context):\n    return rows and [row.get('data') or row['body'] for row in rows]\n"
TENSORS = "import envelopes\n\nclass H(envelopes.TensorHandler):\n    def predict(self, inputs):\n        {}\n"


@pytest.fixture(autouse=True)
def _in_folder_with_a_handler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("echo.py").write_text(ECHO)
    np.save("x.npy", np.ones((2, 3), np.float32))


def members(path):
    with zipfile.ZipFile(path) as file:
        return set(file.namelist()) - {"MAR-INF/MANIFEST.json", "model-config.yaml", "envelopes_handler.py"}


def test_versions_share_a_store_and_are_replaced_only_by_force():
    heading, *_, tried, _ = succeeds("pack", "echo.py").splitlines()
    assert (heading, "give --sample-input" in tried) == ("echo 1.0 (archive model_store/echo.mar)", True)
    succeeds("pack", "--handler", "echo:handle", "--version", 2)
    assert "echo-2.mar holds echo 2; give another --version, or --force" in fails("pack", "echo.py", "--version", 2)
    succeeds("pack", "echo.py", "--version", 2, "--force", "--batch-size", 3)
    found = json.loads(succeeds("inspect", "model_store", "--json"))
    assert [(Path(one["archive"]).name, one["versions"], one["batch_size"]) for one in found] == [
        ("echo-2.mar", ["2"], 3),
        ("echo.mar", ["1.0"], None),
    ]
    before = Path("model_store/echo.mar").read_bytes()
    Path("echo.py").write_text("raise SystemExit('no')")
    assert "SystemExit: no (echo.py, line 1)" in fails("pack", "echo.py", "--force")
    assert Path("model_store/echo.mar").read_bytes() == before
    assert len(list(Path("model_store").iterdir())) == 2


def test_the_archive_holds_what_the_handler_needs_and_nothing_that_it_wrote():
    for name, text in {
        "src/my handler.py": "import first\nopen('litter', 'w')\n" + TENSORS.format("return inputs"),
        "src/first.py": "from tools.text import x",
        "src/tools/text.py": "x = open('a,[1].txt').read() + open('sub/b.txt').read()",
        "src/unused.py": "",
        "a,[1].txt": "a",
        "assets/sub/b.txt": "b",
        "assets/.env": "secret",
        "c.yaml": "\ufeffbatchSize: 2\nmaxBatchDelay: 50\nhandler: {word: né}\n",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    extras = ["--extra-files", "a,[1].txt", "--extra-files", "assets", "--config-file", "c.yaml", "--batch-size", 4]
    assert "also holds first.py, tools" in succeeds("pack", "src/my handler.py", "--sample-input", "x=x.npy", *extras)
    path = Path("model_store/my-handler.mar")
    assert members(path) == {
        "my handler.py",
        "first.py",
        "tools/text.py",
        "a,[1].txt",
        "sub/b.txt",
        "envelopes-schema.json",
    }
    assert read_archive(path).config == {"batchSize": 4, "maxBatchDelay": 50, "handler": {"word": "né"}}
    assert tensors_of(path) == [{"x": ("FP32", [-1, 3])}] * 2


def test_a_handler_in_a_package_brings_that_package():
    Path("app").mkdir()
    Path("app/__init__.py").write_text("WORD = 1")
    Path("app/handler.py").write_text("from app import WORD\n" + ECHO)
    succeeds("pack", "app/handler.py")
    assert "app/__init__.py" in members("model_store/handler.mar")


@pytest.mark.parametrize("has_init", [True, False])
def test_a_handler_that_imports_relatively_keeps_its_place_in_its_package(has_init, tmp_path):
    for name, text in {
        "v1.0/api/handler.py": "from . import near\nfrom ..far import K\n" + TENSORS.format("return [near.K + K]"),
        "v1.0/api/near.py": "from ..deep.down import K",
        "v1.0/deep/down.py": "K = 3",
        "v1.0/far.py": "K = 4",
        "v1.0/unused.py": "",
        **({"v1.0/__init__.py": "", "v1.0/api/__init__.py": ""} if has_init else {}),
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    succeeds("pack", "handler.py", "--model-store", tmp_path / "store", cwd="v1.0/api")
    assert ("v1_0/unused.py" in members("store/handler.mar")) == has_init
    assert loaded(Path("store/handler.mar")).infer({"x": np.ones(1)})["output-0"].tolist() == [7]


def test_a_module_that_would_hide_one_of_pythons_is_refused():
    Path("h.py").write_text("import random\n" + ECHO)
    Path("random.py").write_text("")
    assert "random.py has the name of one of Python's own modules" in fails("pack", "h.py")


def test_requirements_are_installed_for_the_trial_and_left_to_the_server():
    with zipfile.ZipFile("seven-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("seven.py", "K = 7")
        wheel.writestr("seven-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: seven\nVersion: 1.0\n")
        wheel.writestr("seven-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("seven-1.0.dist-info/RECORD", "")
    Path("h.py").write_text("import seven\n" + ECHO)
    Path("needs.txt").write_text(f"--no-index\n{wheel.filename}\n")
    assert "pip could not install needs.txt" in fails("pack", "h.py", "-r", "needs.txt")
    assert "install_py_dep_per_model" in succeeds("pack", "h.py", "-r", "needs.txt", "--extra-files", "*.whl")
    assert members("model_store/h.mar") == {"h.py", "needs.txt", wheel.filename}
    assert read_archive(Path("model_store/h.mar")).manifest["model"]["requirementsFile"] == "needs.txt"


def test_verbose_shows_what_the_handler_printed_and_the_traceback():
    Path("h.py").write_text("print('hello from the handler')\n" + TENSORS.format("return 1 / 0"))
    printed = envelopes("pack", "h.py", "--sample-input", "x.npy", "--verbose").stderr
    assert "hello from the handler" in printed
    assert "line 6, in predict" in printed


def test_sigterm_leaves_no_process_and_no_files(tmp_path):
    mark = tmp_path / "pid"
    Path("h.py").write_text(f"import os, time\nopen({str(mark)!r}, 'w').write(str(os.getpid()))\ntime.sleep(120)")
    Path("tmp").mkdir()
    process = subprocess.Popen([SCRIPTS / "envelopes", "pack", "h.py"], env={**os.environ, "TMPDIR": "tmp"})
    try:
        trial = int(wait_for(lambda: mark.exists() and mark.read_text()))
        process.terminate()
        assert process.wait(30) == 143
    finally:
        stop(process)
    assert not psutil.pid_exists(trial)
    assert not list(Path("tmp").glob("envelopes*"))


def test_a_handler_that_yields_gives_the_schema_of_its_pieces():
    Path("h.py").write_text(TENSORS.format("yield from ({'row': row} for row in inputs['x'])"))
    assert "It ran its sample" in succeeds("pack", "h.py", "--sample-input", "x=x.npy")
    assert tensors_of(Path("model_store/h.mar"))[1] == {"row": ("FP32", [-1])}


def test_a_csv_with_a_header_gives_columns():
    Path("h.py").write_text(TENSORS.format("return {'total': inputs['count'] * inputs['price']}"))
    Path("rows.csv").write_bytes(b'\xef\xbb\xbfcount;price;"shop name"\r\n2;1.5;a\r\n\r\n3;;b\r\n')
    succeeds("pack", "h.py", "--sample-input", "rows.csv")
    columns = {"count": ("INT64", [-1]), "price": ("FP64", [-1]), "shop name": ("BYTES", [-1])}
    assert tensors_of(Path("model_store/h.mar"))[0] == columns


def test_a_row_handler_gets_its_own_json_whole():
    Path("own.py").write_text(
        "import json\ndef handle(rows, context):\n    return rows and [json.loads(rows[0]['body'])['question']]\n"
    )
    Path("q.json").write_text('{"question": "why?"}')
    assert "It ran its sample" in succeeds("pack", "own.py", "--sample-input", "q.json")
    assert "no schema" in succeeds("inspect", "model_store/own.mar")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import absent_module", "No module named 'absent_module' (h.py, line 1); install it"),
        ("def handle(:", "SyntaxError"),
        (
            "try:\n    1 / 0\nexcept Exception as error:\n    raise ImportError('no X') from error",
            "ImportError: no X (h.py, line 4), first caused by ZeroDivisionError: division by zero (h.py, line 2)",
        ),
        ("x = 1", "h.py has no handler"),
        ("class A:\n    handle = 1\nclass B:\n    handle = 2", "has the handlers A, B; name one, as in h.py:A"),
        ("import os\nprint('bye', flush=True)\nos._exit(3)", "status 3. bye"),
        (
            TENSORS.format("raise ValueError('a\\nb\\x1b[2J')"),
            "sample failed: ValueError: a b\\u001b[2J (h.py, line 5)",
        ),
        (TENSORS.format("yield inputs; 1 / 0"), "sample failed: ZeroDivisionError"),
        (TENSORS.format("return self.model(inputs)"), "envelopes pack MODEL --handler"),
        (TENSORS.format("return inputs['pixels']"), "name the input, as in --sample-input pixels=FILE"),
    ],
)
def test_a_faulty_handler_is_one_line_with_its_real_error(source, expected):
    Path("h.py").write_text(source)
    assert expected in fails("pack", "h.py", "--sample-input", "x.npy")
    assert not Path("model_store").exists()


class Trap:
    def __reduce__(self):
        return open, (str(Path("sprung").absolute()), "w")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "name what to pack"),
        (["absent.pt2"], "there is no file or folder 'absent.pt2'"),
        (["./absent"], "there is no file or folder"),
        (["absent.py"], "there is no file absent.py"),
        (["."], "has no config.json"),
        (["image_classifier"], "--handler image_classifier"),
        (["weights.pt"], "export it with torch.export.save("),
        (["trap.pkl"], "export it with torch.export.save("),
        (["cut.pt2"], "is empty or cut short"),
        (["weights.pt", "--model-file", "echo.py"], "echo.py defines no subclass of torch.nn.Module"),
        (["echo.py", "--name", "../up"], "give a --name"),
        (["echo.py", "--version", "1/2"], "give a --version"),
        (["echo.py", "--model-store", "x.npy/store"], "x.npy is a file"),
        (["echo.py", "--sample-input", "trap.pkl"], "is a pickle"),
        (["echo.py", "--sample-input", "objects.npy"], "objects, which are pickled"),
        (["echo.py", "--sample-input", "x=absent.npy"], "there is no file absent.npy"),
        (["echo.py", "--extra-files", "x.npy,absent*"], "there is no file absent*"),
        (["echo.py", "--config-file", "absent.yaml"], "absent.yaml: No such file"),
        (["echo.py", "--config-file", "typo.yaml"], "did you mean share_calls?"),
        (["echo.py", "--config-file", "quoted.yaml"], "responseTimeout in quoted.yaml must be a positive whole number"),
        (["echo.py", "--config-file", "plural.yaml"], "must be under envelope:, not under envelopes:"),
        (["weights.pt:ema"], "give that with --model-file"),
    ],
)
def test_a_mistake_is_one_line_and_unpickles_nothing(arguments, expected):
    torch.save({"weight": Trap()}, "weights.pt")
    Path("trap.pkl").write_bytes(pickle.dumps(Trap()))
    np.save("objects.npy", np.array([Trap()]))
    Path("cut.pt2").write_bytes(Path("weights.pt").read_bytes()[:100])
    Path("typo.yaml").write_text("envelope: {share_call: false}")
    Path("plural.yaml").write_text("envelopes: {share_calls: false}")
    Path("quoted.yaml").write_text("responseTimeout: '300'")
    assert expected in fails("pack", *arguments)
    assert not Path("model_store").exists()
    assert not Path("sprung").exists()


def in_python(code, *arguments):
    program = f"import sys\n{code}\nfrom envelopes._cli.main import main\nmain()"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("command", ["pack", "inspect", "infer"])
def test_help_needs_no_heavy_import(command):
    result = in_python("sys.modules.update(torch=None, numpy=None, requests=None)", command, "--help")
    assert result.stdout.startswith("Usage:"), result.stderr


def test_a_missing_extra_is_named():
    (line,) = in_python("sys.modules['transformers'] = None", "pack", "some/model").stderr.splitlines()
    assert "[huggingface]" in line
