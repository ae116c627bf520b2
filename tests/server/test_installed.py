"""The product as users get it: the README's demo, and a wheel installed outside the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import grpc
import pytest
import requests
import ts
from support.gateway import gateway
from support.guarded import grpc_infer, grpc_request
from support.manual import ROOT
from support.rig import HANDLERS, torchserve
from support.wire import data, entry

from handlers import build, demo

pytestmark = pytest.mark.server

HOOKS = "ts/torch_handler/request_envelope/"
PIP = "-m", "pip", "-q", "--disable-pip-version-check"


def test_the_demo(tmp_path, capsys):
    build.build(tmp_path)
    demo.main(tmp_path)
    printed = capsys.readouterr().out
    assert '["English","French","German"]' in printed
    assert '"id":"caller-1"' in printed


def test_a_wheel_serves_and_leaves_torchserve_as_it_was(tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "model_store", "__pycache__")
    )
    subprocess.run(
        [sys.executable, *PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    package = {path.relative_to(source).as_posix() for path in (source / "envelopes").rglob("*") if path.is_file()}
    assert package - shipped == set()
    added = {name for name in shipped if name.startswith("ts/")}
    assert added == {f"{HOOKS}{name}.py" for name in ("oip", "tfserving", "sagemaker", "auto")}

    # A venv with its own copy of TorchServe, which borrows the other dependencies but not the checkout's .pth file.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    shutil.copytree(Path(ts.__file__).parent, packages / "ts", ignore=shutil.ignore_patterns("__pycache__"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin" / "python"
    (home / "bin" / "torchserve").write_text(f"#!{python}\nfrom ts.model_server import start\nstart()\n")
    (home / "bin" / "torchserve").chmod(0o755)

    def torchserves_files():
        return {path: path.read_bytes() for path in (packages / "ts").rglob("*.py")}

    before = torchserves_files()
    subprocess.run([python, *PIP, "install", "--no-deps", "--ignore-installed", wheel], check=True, cwd=tmp_path)
    located = subprocess.run(
        [python, "-c", "import envelopes; print(envelopes.__file__)"], capture_output=True, text=True, cwd=tmp_path
    )
    assert located.stdout.startswith(str(packages))
    with torchserve({"rows": {"handler": HANDLERS / "probe_rows:commands"}}, "oip", scripts=home / "bin") as server:
        assert data(
            requests.post(f"{server.url}/v2/models/rows/infer", json={"inputs": [entry("x", [1])]}, timeout=20)
        ) == [1]
        with gateway(server.log.parent / "store", command=(home / "bin" / "envelopes", "serve")) as running:
            assert "swagger" in requests.get(f"{running.url}/docs", timeout=20).text
            with grpc.insecure_channel(running.grpc) as channel:
                assert grpc_infer(channel, grpc_request("x", "mine")).outputs[0].contents.bytes_contents == [b"mine"]
    subprocess.run([python, *PIP, "uninstall", "-y", "torchserve-envelopes"], check=True, cwd=tmp_path)
    assert torchserves_files() == before
