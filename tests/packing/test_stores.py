"""`pack` and `inspect` on a store that holds archives of every format, and what `pack` leaves to the server."""

import json
import zipfile
from pathlib import Path

import pytest
from packing.tools import fails, succeeds
from support.rig import SCRIPTS, run_archiver

from envelopes._archive import read_archive


@pytest.fixture(autouse=True)
def _in_folder_with_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text("def handle(rows, context):\n    return rows\n")
    Path("store").mkdir()


def archive(name, form):
    options = ["--model-name", name, "--version", "1.0", "--handler", "m.py", "--export-path", "store"]
    run_archiver([SCRIPTS / "torch-model-archiver", *options, "--archive-format", form])


def workflow(name):
    with zipfile.ZipFile(f"store/{name}.war", "w") as file:
        file.writestr("WAR-INF/MANIFEST.json", json.dumps({"workflow": {"workflowName": name}}))


def listed(target="store"):
    return [(one["name"], Path(one["archive"]).name) for one in json.loads(succeeds("inspect", target, "--json"))]


def test_inspect_finds_every_format():
    for name, form in {"a": "default", "b": "tgz", "c": "no-archive"}.items():
        archive(name, form)
    workflow("d")
    assert listed() == [("a", "a.mar"), ("b", "b.tar.gz"), ("c", "c"), ("d", "d.war")]
    assert listed("store/b.tar.gz") + listed("store/c") == [("b", "b.tar.gz"), ("c", "c")]
    Path("store").rename("model-store")  # as KServe lays it out
    assert len(listed(".")) == 4


def test_a_tarred_archive_is_replaced_and_never_joined():
    archive("m", "tgz")
    assert "m.tar.gz holds m 1.0" in fails("pack", "m.py", "--model-store", "store")
    succeeds("pack", "m.py", "--model-store", "store", "--force")
    assert listed() == [("m", "m.mar")]


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (lambda: archive("m", "no-archive"), "the folder store/m holds m 1.0"),
        (lambda: workflow("m"), "holds a workflow named m"),
        (lambda: Path("store/m.mar").write_text("cut short"), "it may hold m 1.0"),
    ],
)
def test_force_replaces_no_folder_no_workflow_and_nothing_unread(prepare, expected):
    prepare()
    assert expected in fails("pack", "m.py", "--model-store", "store", "--force")
    assert len(list(Path("store").iterdir())) == 1


def test_only_what_the_user_gave_is_in_the_config():
    succeeds("pack", "m.py")
    assert "configFile" not in read_archive(Path("model_store/m.mar")).manifest["model"]
    Path("c.yaml").write_text("batchSize: 4\nmax_batch_delay: 9\nmaxWorkers: 2\n")
    printed = succeeds("pack", "m.py", "--config-file", "c.yaml", "--force")
    assert "is spelt maxBatchDelay" in printed
    assert "number of workers has no effect" in printed
    assert list(read_archive(Path("model_store/m.mar")).config) == ["batchSize", "max_batch_delay", "maxWorkers"]
