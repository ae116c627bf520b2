"""`--optimize` on exports and checkpoints: the answers stay, or the model stays on torch."""

import json
import runpy
import sys
import zipfile

import numpy as np
import pytest
import torch
from packing.tools import envelopes, export, fails, loaded, succeeds

from envelopes._archive import read_archive
from envelopes._engine.plan import plan_for

NET = """
import os, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = torch.nn.Embedding(10, 200), torch.nn.Linear(200, 200)
        self.outer = torch.nn.Linear(200, 3)

    def forward(self, x):
        y = self.outer(self.inner(self.table(x[:, 0].long() - 1) * x[:, 1:]).relu())
        return {}
"""
X = np.float32([[1, 0.5], [4, -2], [10, 3]])


def packed_checkpoint(folder, result, *flags):
    """What pack did, and the model itself."""
    (folder / "net.py").write_text(NET.format(result))
    torch.manual_seed(0)
    net = runpy.run_path(folder / "net.py")["Net"]().eval().requires_grad_(False)
    torch.save(net.state_dict(), folder / "m.pth")
    np.save(folder / "x.npy", X)
    return envelopes("pack", "m.pth", "--model-file", "net.py", "--sample-input", "x.npy", *flags, cwd=folder), net


def described(folder):
    (found,) = json.loads(succeeds("inspect", "model_store", "--json", cwd=folder))
    return found["runtime"], found["optimize"]


def answer(model, x):
    return model.infer({"x": x})["output-0"]


def test_exact_gives_torchs_answers_and_refusals(tmp_path, caplog, monkeypatch):
    done, net = packed_checkpoint(tmp_path, "y", "--optimize", "exact")
    assert "Exporting the model" in done.stdout
    assert "It runs on ONNX Runtime" in done.stdout, done.stdout + done.stderr
    assert described(tmp_path) == ("onnxruntime", "exact")
    model = loaded(tmp_path / "model_store/m.mar")
    for x in (X, X[:1], np.tile(X, (1000, 1))):
        np.testing.assert_allclose(answer(model, x), net(torch.tensor(x)), atol=1e-5)
    for id in (0, 11):
        with pytest.raises(AssertionError, match="400"):
            answer(model, np.float32([[id, 1]]))
    assert "on torch" not in caplog.text
    assert np.isnan(answer(model, np.float32([[1, np.nan]]))).all()
    assert "on torch too" in caplog.text

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    np.testing.assert_allclose(answer(loaded(tmp_path / "model_store/m.mar"), X), net(torch.tensor(X)), atol=1e-5)
    assert "needs onnxruntime" in caplog.text


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("-y if x.max() > 1000 else y", "branches on the values"),
        ("-y if len(x) == 77 else y", "branches on the sizes"),
        ("-y if x.shape[0] > 77 else y", "branches on the sizes"),
        ("-y if x.shape[0] == 1 else y", "differs by"),
        ("-y if x.shape[0] == 1 and x.max() > 1000 else y", "branches on the values"),
        ("os._exit(9) if torch.compiler.is_exporting() else y", "the process that optimized it ended"),
    ],
)
def test_what_cannot_be_exported_soundly_stays_on_torch(tmp_path, result, reason):
    done, net = packed_checkpoint(tmp_path, result, "--optimize", "exact")
    assert reason in done.stdout, done.stdout + done.stderr
    assert described(tmp_path) == ("torch", "off")
    assert not any("graph" in name for name in zipfile.ZipFile(tmp_path / "model_store/m.mar").namelist())
    model = loaded(tmp_path / "model_store/m.mar")
    for x in (X[:1], np.float32([[1, 2000]]), np.resize(X, (77, 2)), np.resize(X, (5000, 2))):
        np.testing.assert_allclose(answer(model, x), net(torch.tensor(x)), rtol=1e-4, atol=1e-4)


def test_an_export_keeps_a_guard_that_a_graph_would_drop(tmp_path):
    class Even(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.shape[0] != 50 else x

    export(Even(2, 2).eval(), tmp_path / "m.pt2", (torch.rand(4, 2),), dynamic=({0: torch.export.Dim.AUTO},))
    assert "It runs on torch" in succeeds("pack", "m.pt2", "--optimize", "exact", cwd=tmp_path)
    with pytest.raises(AssertionError, match="400"):
        answer(loaded(tmp_path / "model_store/m.mar"), np.ones((50, 2), "f4"))


def test_int8_of_an_export_is_close_at_any_size(tmp_path):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(200, 64), torch.nn.GELU(), torch.nn.Linear(64, 3)).eval()
    axes = {0: torch.export.Dim("batch", max=100), 1: torch.export.Dim("length", max=40)}
    export(net.requires_grad_(False), tmp_path / "m.pt2", (torch.randn(2, 5, 200),), dynamic=(axes,))
    assert "in int8" in succeeds("pack", "m.pt2", "--optimize", "int8", cwd=tmp_path)
    model = loaded(tmp_path / "model_store/m.mar")
    for x in (torch.randn(1, 1, 200), torch.randn(100, 40, 200)):
        assert 1e-5 < np.abs(model.infer({"input": x})["output-0"] - net(x).numpy()).max() < 0.02
    model.assert_same_in_batch([{"input": torch.randn(1, 7, 200)} for _ in range(4)])


def test_bf16_is_close_and_keeps_the_datatype(tmp_path):
    done, net = packed_checkpoint(tmp_path, "y", "--optimize", "bf16")
    assert "on its sample, the largest difference is" in done.stdout, done.stdout + done.stderr
    assert described(tmp_path) == ("torch", "bf16")
    found = answer(loaded(tmp_path / "model_store/m.mar"), X)
    assert found.dtype == np.float32
    assert 1e-5 < np.abs(found - net(torch.tensor(X)).numpy()).max() < 0.03


def test_a_lossy_level_that_cannot_be_had_is_an_error(tmp_path):
    done, _ = packed_checkpoint(tmp_path, "-y if x.max() > 1000 else y", "--optimize", "int8")
    assert (done.returncode, "int8 cannot be had" in done.stderr) == (1, True)
    (tmp_path / "h.py").write_text("def handle(data, context):\n    return data")
    assert "a handler of your own" in fails("pack", "h.py", "--optimize", "bf16", cwd=tmp_path)
    assert not (tmp_path / "model_store").exists()


def test_pack_chooses_a_batch_size_that_any_setting_overrules(tmp_path):
    done, _ = packed_checkpoint(tmp_path, "y")
    assert "under a millisecond" in done.stdout, done.stdout + done.stderr
    archive = read_archive(tmp_path / "model_store/m.mar")
    settings = plan_for(archive, {}).settings
    assert (archive.config, settings.batch_size, settings.max_batch_delay) == ({}, 32, 0)
    assert plan_for(archive, {"models": '{"m": {"1.0": {"batchSize": 2}}}'}).settings.batch_size == 2
    packed_checkpoint(tmp_path, "y", "--batch-size", 1, "--force")
    assert plan_for(read_archive(archive.path), {}).settings.batch_size == 1


@pytest.mark.parametrize("result", ["-y if x.max() > 1000 else y", "y - y.mean(0) * 1e-30", "-y if len(x) > 20 else y"])
def test_no_batch_size_is_chosen_where_a_neighbour_could_change_an_answer(tmp_path, result):
    packed_checkpoint(tmp_path, result)
    assert plan_for(read_archive(tmp_path / "model_store/m.mar"), {}).settings.batch_size == 1
