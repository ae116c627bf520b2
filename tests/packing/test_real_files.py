"""Real models as ONNX files and as a checkpoint, against calling them directly. `pytest -s` shows the differences."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from packing.tools import loaded, succeeds

from envelopes import Message, Tensor
from envelopes._protocols import v2
from envelopes.testing import message

pytestmark = [
    pytest.mark.skipif(not os.environ.get("ALL_REAL_MODELS"), reason="set ALL_REAL_MODELS=1 to download models"),
    pytest.mark.filterwarnings("ignore"),
]
RESNET = """import torch, transformers

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))

    def forward(self, pixels):
        return {"logits": self.resnet(pixels).logits}
"""
PIXELS = [{"pixels": one} for one in np.random.default_rng(0).normal(size=(4, 1, 3, 224, 224)).astype("float32")]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def resnet():
    namespace = {}
    exec(RESNET, namespace)
    module = namespace["Net"]()
    module.resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return module.eval()


def compare(label, requests, direct, *arguments):
    assert "runs alone" not in succeeds("pack", *arguments, "--name", "m", "--batch-size", len(requests))
    model = loaded("model_store/m.mar")
    written = [v2.write_request([Tensor(*item) for item in one.items()], binary=True) for one in requests]
    messages = [message(*one) for one in written]
    expected = np.concatenate([direct(one) for one in requests])
    for way, replies in {"alone": map(model.send, messages), "in a batch": model.send_batch(messages)}.items():
        outputs = [v2.read_response(Message(bytearray(one.body), one.headers)).outputs for one in replies]
        largest = np.abs(np.concatenate([next(iter(one.values())).numpy() for one in outputs]) - expected).max()
        print(f"{label}, {way}: {largest:.0e}")
        assert largest < 1e-3


def logits_of(module):
    return lambda request: module(torch.from_numpy(request["pixels"]))["logits"].detach()


def test_a_published_onnx_file():
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "m.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["", "A fine film.", "Ein viel längerer Satz über etwas ganz anderes.", "word " * 100]
    requests = [dict(tokenizer([one], padding="max_length", max_length=128, return_tensors="np")) for one in texts]
    session = onnxruntime.InferenceSession("m.onnx")
    compare("MiniLM against onnxruntime", requests, lambda request: session.run(None, request)[0], "m.onnx")


def test_a_dynamically_quantised_file_never_shares_a_call():
    """It scales each tensor by its largest value, which may be another caller's."""
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), "m.onnx")
    assert "runs alone, because a row's answer changes" in succeeds("pack", "m.onnx")


def test_what_torchs_onnx_exporter_writes(resnet):
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(resnet, (torch.ones(2, 3, 224, 224),), "m.onnx", dynamic_shapes=shapes, verbose=False)
    assert Path("m.onnx.data").exists()
    compare("ResNet-50 as ONNX against torch", PIXELS, logits_of(resnet), "m.onnx")


def test_a_wrapped_checkpoint(resnet):
    Path("net.py").write_text(RESNET)
    torch.save({"epoch": 90, "state_dict": torch.nn.DataParallel(resnet).state_dict()}, "last.ckpt")
    np.savez("x.npz", **PIXELS[0])
    options = ["--model-file", "net.py", "--sample-input", "x.npz"]
    compare("ResNet-50 as a checkpoint", PIXELS, logits_of(resnet), "last.ckpt", *options)
