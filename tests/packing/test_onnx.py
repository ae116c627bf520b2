"""ONNX files, against calling onnxruntime and the exported module directly."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from packing.tools import fails, loaded, succeeds, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(100, 16)

    def forward(self, ids, mask):
        summed = (self.table(ids) * mask[..., None]).sum(1)
        return summed, summed.argmax(1)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("tagger"), Tagger().eval()
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
    names = {"input_names": list(axes), "output_names": ["sum", "best"]}
    torch.onnx.export(module, tuple(inputs(2).values()), folder / "t.onnx", dynamic_axes=axes, dynamo=False, **names)
    onnx.save(onnx.load(folder / "t.onnx"), folder / "t.onnx", save_as_external_data=True, location="t.onnx.data")
    assert "runs alone" not in succeeds("pack", "t.onnx", "--batch-size", 4, cwd=folder)
    return module, folder, loaded(folder / "model_store/t.mar")


def inputs(rows, length=5):
    random = torch.Generator().manual_seed(rows)
    shape = rows, length
    return {"ids": torch.randint(100, shape, generator=random), "mask": torch.rand(shape, generator=random)}


def save_graph(path, nodes, takes, gives):
    graph = helper.make_graph(nodes, "graph", takes, gives)
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=versions, ir_version=8), path, format="protobuf")


def test_the_graph_gives_the_schema(tagger):
    assert tensors_of(tagger[1] / "model_store/t.mar") == [
        {"ids": ("INT64", [-1, -1]), "mask": ("FP32", [-1, -1])},
        {"sum": ("FP32", [-1, 16]), "best": ("INT64", [-1])},
    ]


def test_it_answers_as_onnxruntime_and_as_the_module_alone_and_in_a_batch(tagger):
    module, folder, model = tagger
    found = model.infer(inputs(3, 7))
    session = onnxruntime.InferenceSession(folder / "t.onnx")
    np.testing.assert_equal(list(found.values()), session.run(None, {k: v.numpy() for k, v in inputs(3, 7).items()}))
    np.testing.assert_allclose(found["sum"], module(**inputs(3, 7))[0].detach(), atol=1e-5)
    model.assert_same_in_batch([inputs(1), inputs(3), inputs(2, 9)])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"ids": np.full((2, 5), 100)}, "out of data bounds"), ({"mask": np.ones((2, 4), np.float32)}, "4 by 5")],
)
def test_what_the_graph_cannot_take_is_the_callers_fault(tagger, changes, cause):
    with pytest.raises(AssertionError, match=f"400.*{cause}") as refusal:
        tagger[2].infer({**inputs(2), **changes})
    assert ".h:" not in str(refusal.value)


def test_missing_weights_and_a_cut_file_are_named(tagger, tmp_path):
    graph = (tagger[1] / "t.onnx").read_bytes()
    (tmp_path / "t.onnx").write_bytes(graph)
    assert "keeps weights in 't.onnx.data', which is missing" in fails("pack", "t.onnx", cwd=tmp_path)
    (tmp_path / "t.onnx").write_bytes(graph[:100])
    assert "cut short" in fails("pack", "t.onnx", cwd=tmp_path)


def test_text_stays_text_and_a_map_for_each_row_is_json(tmp_path):
    nodes = [
        helper.make_node("Identity", ["text"], ["same"]),
        helper.make_node("ZipMap", ["x"], ["scores"], domain="ai.onnx.ml", classlabels_strings=["a", "b"]),
    ]
    scores = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    text, same = (helper.make_tensor_value_info(name, TensorProto.STRING, [None]) for name in ("text", "same"))
    takes = [text, helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 2])]
    gives = [same, helper.make_value_info("scores", helper.make_sequence_type_proto(scores))]
    save_graph(tmp_path / "no suffix", nodes, takes, gives)
    assert "runs alone" not in succeeds("pack", "no suffix", "--name", "m", "--batch-size", 2, cwd=tmp_path)
    found = loaded(tmp_path / "model_store/m.mar").infer({"text": ["né"], "x": np.float32([[0.25, 0.5]])})
    assert {name: array.tolist() for name, array in found.items()} == {
        "same": ["né".encode()],
        "scores": [b'{"a":0.25,"b":0.5}'],
    }


def test_a_graph_that_mixes_rows_never_shares_a_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    save_graph("m.onnx", [helper.make_node("Softmax", ["x"], ["y"], axis=0)], [x], [y])
    np.save("x.npy", np.ones((1, 3)))
    assert "runs alone" in succeeds("pack", "m.onnx", "--batch-size", 2, "--sample-input", "x.npy")
    assert tensors_of(Path("model_store/m.mar")) == [{"x": ("FP32", [-1, -1])}, {"y": ("FP32", [-1, -1])}]
