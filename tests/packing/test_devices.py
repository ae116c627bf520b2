"""An export that was made on a GPU. With none here, its file is that of a CPU's export with the device rewritten."""

import io
import zipfile

import numpy as np
import pytest
import torch
from packing.tools import export, loaded, succeeds

from envelopes._worker.exported import load_program

CPU, GPU = b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 7}'


class Shifted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.arange(2, device=x.device)


@pytest.fixture
def module(tmp_path, monkeypatch):
    module = Shifted(3, 2)
    with monkeypatch.context() as patched:
        patched.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        export(module, saved := io.BytesIO(), (torch.ones(2, 3),))
    with zipfile.ZipFile(saved) as original, zipfile.ZipFile(tmp_path / "m.pt2", "w") as rewritten:
        for name in original.namelist():
            rewritten.writestr(name, original.read(name).replace(CPU, GPU))
    return module


def test_an_export_of_a_gpu_is_packed_and_served_without_that_gpu(module, tmp_path):
    with pytest.raises((AssertionError, RuntimeError)):
        torch.export.load(tmp_path / "m.pt2").module()(torch.ones(2, 3))
    succeeds("pack", "m.pt2", cwd=tmp_path)
    x = torch.rand(2, 3)
    found = loaded(tmp_path / "model_store/m.mar").infer({"x": x})["output-0"]
    np.testing.assert_allclose(found, module(x).detach(), atol=1e-6)


def test_weights_and_graph_move_to_the_workers_device(module, tmp_path):
    moved = load_program(str(tmp_path / "m.pt2"), torch.device("meta")).module()
    assert moved(torch.ones(2, 3, device="meta")).device.type == "meta"
