"""Checkpoints as training scripts save them."""

import argparse
import collections
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from packing.tools import fails, loaded, succeeds, tensors_of

from envelopes._pack.errors import PackError
from envelopes._pack.trial.checkpoints import load_weights

NET = """import torch

class Block(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout())

class Net(torch.nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.block = Block(width)

    def forward(self, x, scale=2.0):
        return self.block(x) * scale

def wide():
    return Net(4)
"""
X = np.random.default_rng(0).random((5, 3), np.float32)


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    np.save("x.npy", X[:2])
    return runpy.run_path("net.py")["Net"]


class Trap:
    def __reduce__(self):
        return open, (str(Path("sprung").absolute()), "w")


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def found_in(checkpoint, model, key=None, **saving):
    torch.save(checkpoint, "c.pt", **saving)
    return load_weights(model, Path("c.pt"), "c.pt", key)


@pytest.mark.parametrize(
    ("wrapped", "key"),
    [
        (lambda weights: weights, ""),
        (lambda weights: {"epoch": 3, "model_state_dict": weights, "loss": torch.ones(1)}, "model_state_dict"),
        (lambda weights: {"state_dict": {**under("net.", weights), "loss.weight": torch.ones(2)}}, "state_dict.net"),
        (lambda weights: under("module._orig_mod.", weights), "module"),
        (lambda weights: {name: one for name, one in weights.items() if "num_batches" not in name}, ""),
        (lambda weights: [weights, 7], "0"),
        (lambda weights: {"model": weights, "args": argparse.Namespace(a=Path()), "best": np.float64(1)}, "model"),
        (lambda weights: {"model": weights, "log": collections.defaultdict(list, a=[1]), "trap": Trap()}, "model"),
    ],
)
def test_the_weights_are_found_and_no_code_is_run(net, wrapped, key):
    trained, model = net(), net()
    assert found_in(wrapped(trained.state_dict()), model) == key
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert not Path("sprung").exists()


def test_of_two_sets_of_weights_the_user_picks_one(net):
    plain, averaged, model = net(), net(), net()
    checkpoint = {"model": plain.state_dict(), "ema": under("module.", averaged.state_dict())}
    with pytest.raises(PackError, match=r"'model', 'ema.module'; name one, as in c.pt:ema.module"):
        found_in(checkpoint, model)
    for key, expected in {"model": plain, "ema": averaged}.items():
        found_in(checkpoint, model, key)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(PackError, match=r"no weights under 'best'; it has model, ema\.module"):
        found_in(checkpoint, model, "best")


def test_what_does_not_fit_or_is_no_weights_is_refused(net):
    weights = net().state_dict()
    for checkpoint, saving, cause in [
        ({"model": net(4).state_dict()}, {}, "c.pt:model do not fit Net.*size mismatch for block.0.weight"),
        ({**weights, "head.bias": torch.ones(1)}, {}, "the model has no head.bias"),
        (dict(list(weights.items())[:1]), {}, "they lack block.0.bias"),
        (torch.nn.Linear(3, 2), {}, "pickled module"),
        ({"model": weights, "trap": Trap()}, {"_use_new_zipfile_serialization": False}, "runs no code"),
    ]:
        with pytest.raises(PackError, match=cause):
            found_in(checkpoint, net(), **saving)
    assert not Path("sprung").exists()


def test_a_checkpoint_needs_no_handler_and_answers_as_its_module(net):
    module = net()
    module(torch.from_numpy(X)).sum().backward()
    optimizer = torch.optim.Adam(module.parameters())
    optimizer.step()
    torch.save({"state_dict": under("model.", module.state_dict()), "optimizer": optimizer.state_dict()}, "last.ckpt")
    printed = succeeds("pack", "last.ckpt", "--model-file", "net.py", "--sample-input", "x.npy", "--batch-size", 4)
    assert "under 'state_dict.model'" in printed
    assert "runs alone" not in printed
    assert tensors_of(Path("model_store/last.mar")) == [{"x": ("FP32", [-1, 3])}, {"output-0": ("FP32", [-1, 2])}]
    model = loaded("model_store/last.mar")
    np.testing.assert_array_equal(model.infer({"x": X})["output-0"], module.eval()(torch.from_numpy(X)).detach())
    model.assert_same_in_batch([{"x": X[:1]}, {"x": X[1:]}])


def test_safetensors_and_a_function_that_builds_the_model(net):
    from safetensors.torch import save_file

    module = net(4).eval()
    save_file(module.state_dict(), "w.safetensors")
    np.savez("x.npz", x=X, scale=3)
    succeeds("pack", "w.safetensors", "--model-file", "net.py:wide", "--sample-input", "x.npz")
    found = loaded("model_store/w.mar").infer({"x": X, "scale": np.array(0.5)})["output-0"]
    np.testing.assert_array_equal(found, module(torch.from_numpy(X), 0.5).detach())


@pytest.mark.parametrize(
    "initialize",
    [
        "super().initialize(context)",
        "self.model = net.Net().eval(); self.model.load_state_dict(torch.load('c.pth')['model'])",
    ],
    ids=["torchserves-loader", "own-loader"],
)
def test_a_handler_gets_the_checkpoint_in_the_form_that_it_reads(net, initialize):
    module = net().eval()
    torch.save({"model": module.state_dict()}, "c.pth")
    Path("h.py").write_text(
        "import envelopes, net, torch\nclass H(envelopes.TensorHandler):\n"
        f"    def initialize(self, context):\n        {initialize}\n"
        "    def predict(self, inputs):\n        return self.model(torch.from_numpy(inputs['x']))\n"
    )
    succeeds("pack", "c.pth", "--model-file", "net.py:Net", "--handler", "h.py")
    found = loaded("model_store/c.mar").infer({"x": X})["output-0"]
    np.testing.assert_array_equal(found, module(torch.from_numpy(X)).detach())


def test_a_class_that_needs_arguments_is_named(net):
    torch.save(net().state_dict(), "c.pth")
    assert "Block needs the arguments width" in fails("pack", "c.pth", "--model-file", "net.py:Block")
