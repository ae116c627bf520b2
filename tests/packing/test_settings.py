"""A packed model follows a setting or a parameter, or refuses it."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from packing.tools import export, fails, loaded, succeeds

from envelopes._worker.compiling import check_compiler, compile_options

X = np.float32([[1, 2]])


@pytest.fixture
def adder(tmp_path):
    shapes = {"x": ["n", 2], "bias": [2], "y": ["n", 2]}
    x, bias, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items())
    default = numpy_helper.from_array(np.float32([10, 20]), "bias")
    graph = helper.make_graph([helper.make_node("Add", ["x", "bias"], ["y"])], "add", [x, bias], [y], [default])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), tmp_path / "m.onnx")
    return "m.onnx"


def test_an_onnx_input_with_a_default_may_be_given(tmp_path, adder):
    succeeds("pack", adder, cwd=tmp_path)
    model = loaded(tmp_path / "model_store/m.mar")
    assert model.infer({"x": X})["y"].tolist() == [[11, 22]]
    assert model.infer({"x": X, "bias": np.int64([100, 200])})["y"].tolist() == [[101, 202]]
    model.assert_same_in_batch([{"x": np.float32([[1, 2], [3, 4]]), "bias": np.float32([n, 0])} for n in range(3)])
    with pytest.raises(AssertionError, match=r"400.*'scale' is not supported by this model"):
        model.infer({"x": X}, {"scale": 2})


def test_an_export_is_compiled_as_pt2_says_and_takes_no_parameters(tmp_path):
    linear, graphs = torch.nn.Linear(2, 2).eval().requires_grad_(False), torch._dynamo.utils.counters["stats"]
    export(linear, tmp_path / "m.pt2", (torch.rand(1, 2),))
    (tmp_path / "c.yaml").write_text("pt2: {compile: {enable: true, backend: eager}}")
    succeeds("pack", "m.pt2", "--config-file", "c.yaml", cwd=tmp_path)
    before = graphs["unique_graphs"]
    model = loaded(tmp_path / "model_store/m.mar")
    np.testing.assert_allclose(model.infer({"input": X}, {"priority": 1})["output-0"], linear(torch.tensor(X)), 1e-6)
    assert graphs["unique_graphs"] > before
    with pytest.raises(AssertionError, match=r"400.*'scale' is not supported by this model"):
        model.infer({"input": X}, {"scale": 2})


@pytest.mark.parametrize(
    ("file", "section", "named"),
    [
        ("m.pt2", "{compile: {enable: true, backend: absent}}", "absent"),
        ("m.pt2", "{compile: {enable: true, mood: max-autotune}}", "mood"),
        ("m.pt2", "{export: {aot_compile: true}}", "pt2.export"),
        ("m.onnx", "inductor", "neither TorchScript nor ONNX"),
    ],
)
def test_a_pt2_setting_that_cannot_be_followed_is_refused(tmp_path, adder, file, section, named):
    export(torch.nn.Linear(2, 2).eval(), tmp_path / "m.pt2", (torch.rand(1, 2),))
    (tmp_path / "c.yaml").write_text(f"pt2: {section}")
    assert named in fails("pack", file, "--config-file", "c.yaml", cwd=tmp_path)


def test_every_form_of_pt2_that_torchserve_reads():
    forms = [None, "eager", {"mode": "m"}, {"compile": {"enable": False}}, {"compile": {"enable": True}}]
    assert [compile_options({"pt2": one}) for one in forms] == [None, {"backend": "eager"}, {"mode": "m"}, None, {}]
    with pytest.raises(ValueError, match="needs enable"):
        compile_options({"pt2": {"compile": {"backend": "eager"}}})


def test_a_compiled_model_with_no_compiler_is_found_out_before_its_first_request():
    class Handler:
        def __init__(self, backend):
            self.model = torch.compile(torch.nn.Linear(2, 2), backend=backend)

    check_compiler(Handler("eager"))
    no_compiler = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True})
    with no_compiler, pytest.raises(ValueError, match=r"install a C\+\+ compiler"):
        check_compiler(Handler("inductor"))
