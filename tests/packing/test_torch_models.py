"""Exports and TorchScript files, packed by the command and run in this process."""

from dataclasses import make_dataclass
from pathlib import Path
from typing import NamedTuple, Optional

import numpy as np
import pytest
import torch
from packing.tools import export, fails, loaded, succeeds, tensors_of
from torch.export import Dim
from torch.utils import _pytree as pytree

from envelopes._archive import read_archive

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 4)

    def forward(self, Ids, extra, scale, *, mask):
        vectors = self.table(Ids) * mask[..., None] * scale
        return {"sum": vectors.sum(1) + extra["bias"], "parts": (vectors, None, Ids > 4)}


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("tagger"), Tagger()
    batch, length = Dim("batch", max=6), Dim("length", min=3, max=20)
    both = {0: batch, 1: length}
    args = (torch.ones(2, 5, dtype=torch.int64), {"bias": torch.ones(2, 4)}, 3)
    dynamic = {"Ids": both, "extra": {"bias": {0: batch}}, "scale": None, "mask": both}
    export(module, folder / "saved.pt2", args, {"mask": torch.ones(2, 5)}, dynamic)
    (folder / "saved.pt2").rename(folder / "My Tagger.PT2")
    succeeds("pack", "My Tagger.PT2", "--batch-size", 4, "--workers", 3, "--model-store", "a b/c", cwd=folder)
    path = folder / "a b/c/My-Tagger.mar"
    return module, path, loaded(path)


def tagger_inputs(rows=2, length=4, **changes):
    random = np.random.default_rng(rows)
    return {
        "Ids": random.integers(0, 10, (rows, length)),
        "extra.bias": random.random((rows, 4), np.float32),
        "mask": random.random((rows, length), np.float32),
        **changes,
    }


def test_an_export_gives_its_names_datatypes_and_dynamic_axes(tagger):
    assert tensors_of(tagger[1]) == [
        {"Ids": ("INT64", [-1, -1]), "extra.bias": ("FP32", [-1, 4]), "mask": ("FP32", [-1, -1])},
        {"sum": ("FP32", [-1, 4]), "parts.0": ("FP32", [-1, -1, 4]), "parts.2": ("BOOL", [-1, -1])},
    ]
    assert read_archive(tagger[1]).config == {
        "batchSize": 4,
        "minWorkers": 3,
        "maxWorkers": 3,
        "maxBatchDelay": 5,
        "envelope": {"max_call_rows": 6},
    }


@pytest.mark.parametrize("rows", [1, 6])
def test_an_export_answers_as_the_module(tagger, rows):
    module, _, model = tagger
    ids, bias, mask = map(torch.from_numpy, tagger_inputs(rows).values())
    expected, found = module(ids, {"bias": bias}, 3, mask=mask), model.infer(tagger_inputs(rows))
    np.testing.assert_array_equal(found["sum"], expected["sum"].detach())
    np.testing.assert_array_equal(found["parts.2"], expected["parts"][2])


def test_requests_that_pass_the_maximum_together_answer_as_alone(tagger):
    tagger[2].assert_same_in_batch([tagger_inputs(4), tagger_inputs(2), tagger_inputs(5), tagger_inputs(7)])


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (tagger_inputs(rows=7), "'Ids' has size 7 on axis 0.*at most 6"),
        (tagger_inputs(length=2), "'Ids' has size 2 on axis 1.*at least 3"),
        (tagger_inputs(mask=np.ones((3, 4), np.float32)), "'mask' has size 3 on axis 0.*the 2 of 'Ids'"),
        (tagger_inputs(Ids=np.full((2, 4), 10)), "'Ids' holds 10.*0 to 9"),
        (tagger_inputs(Ids=np.full((2, 4), -1)), "'Ids' holds -1"),
    ],
)
def test_what_the_export_cannot_take_is_the_callers_fault(tagger, inputs, cause):
    with pytest.raises(AssertionError, match=f"400.*{cause}"):
        tagger[2].infer(inputs)


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_model_that_mixes_rows_never_shares_a_call(tmp_path):
    export(Centred(), "m.pt2", (torch.zeros(2, 3),), dynamic=({0: Dim("batch")},))
    assert "runs alone, because a row's answer changes" in succeeds("pack", "m.pt2", "--batch-size", 2)
    requests = [{"x": np.ones((2, 3), np.float32)}, {"x": np.zeros((1, 3), np.float32)}]
    loaded(Path("model_store/m.mar")).assert_same_in_batch(requests)


class Squeezed(torch.nn.Module):
    def forward(self, x):
        return (x * 2).squeeze()


def test_a_model_that_squeezes_a_lone_row_never_shares_a_call(tmp_path):
    export(Squeezed(), "m.pt2", (torch.zeros(2, 3),), dynamic=({0: Dim("batch")},))
    assert "runs alone" in succeeds("pack", "m.pt2", "--batch-size", 2)
    loaded(Path("model_store/m.mar")).assert_same_in_batch([{"x": np.ones((1, 3), np.float32)}] * 2)


def test_torchscript_that_squeezes_its_sample_of_one_row_keeps_that_shape():
    torch.jit.script(Squeezed()).save("m.pt")
    np.save("x.npy", np.ones((1, 3), np.float32))
    succeeds("pack", "m.pt", "--sample-input", "x.npy")
    assert tensors_of(Path("model_store/m.mar")) == [{"x": ("FP32", [1, 3])}, {"output-0": ("FP32", [3])}]


class Unbound(torch.nn.Module):
    def forward(self, x):
        return x.unbind()


def test_torchscript_with_a_result_for_each_row_has_a_variable_axis():
    torch.jit.script(Unbound()).save("m.pt")
    np.save("x.npy", np.ones((1, 3), np.float32))
    succeeds("pack", "m.pt", "--sample-input", "x.npy")
    assert tensors_of(Path("model_store/m.mar"))[0] == {"x": ("FP32", [-1, 3])}


class Summary(NamedTuple):
    rows: torch.Tensor
    total: torch.Tensor


class Summarised(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        return self.kind(x.sum(1), x.sum())


def test_a_named_tuple_names_the_outputs_and_a_scalar_has_the_shape_that_it_is_sent_in(tmp_path):
    pytree._register_namedtuple(Summary, serialized_type_name="training.Summary")
    export(Summarised(Summary), "m.pt2", (torch.zeros(2, 3),))
    succeeds("pack", "m.pt2")
    assert tensors_of(Path("model_store/m.mar"))[1] == {"rows": ("FP32", [2]), "total": ("FP32", [1])}
    found = loaded(Path("model_store/m.mar")).infer({"x": np.ones((2, 3), np.float32)})
    assert {name: array.tolist() for name, array in found.items()} == {"rows": [3, 3], "total": [6]}


def test_a_program_that_torch_cannot_load_gives_the_real_reason():
    kind = make_dataclass("Report", ["rows", "total"])
    torch.export.register_dataclass(kind, serialized_type_name="training.Report")
    export(Summarised(kind), "m.pt2", (torch.zeros(2, 3),))
    assert "training.Report in pytree is not registered" in fails("pack", "m.pt2")
    Path("own.py").write_text("import envelopes\n\nclass H(envelopes.TensorHandler):\n    predict = print\n")
    assert "training.Report in pytree is not registered" in fails("pack", "m.pt2", "--handler", "own.py")


class Printed:
    def __reduce__(self):
        return print, ()


def test_code_in_an_exports_pickle_is_named():
    program = torch.export.export(Centred(), (torch.zeros(2, 3),))
    program.example_inputs[0][0].extra = Printed()
    torch.export.save(program, "m.pt2")
    assert "runs code that its pickles name: builtins.print" in succeeds("pack", "m.pt2")


def test_base_handler_is_said_not_to_load_an_export():
    export(Centred(), "m.pt2", (torch.zeros(2, 3),))
    assert "BaseHandler cannot load an export" in fails("pack", "m.pt2", "--handler", "base_handler")


def test_a_static_export_in_training_mode_is_packed_with_notes():
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout()).bfloat16()
    export(module, "m.pt2", (torch.zeros(2, 3).bfloat16(),))
    np.save("x.npy", np.ones((2, 3)))
    printed = succeeds("pack", "m.pt2", "--batch-size", 2, "--sample-input", "x.npy")
    assert "call eval() first" in printed
    assert "axis 0 of 'input' is not variable" in printed
    assert tensors_of(Path("model_store/m.mar")) == [{"input": ("BF16", [2, 3])}, {"output-0": ("BF16", [2, 2])}]


def test_a_sample_that_does_not_fit_the_export_leaves_nothing_behind(tmp_path):
    export(Centred(), "m.pt2", (torch.zeros(2, 3),))
    np.save("x.npy", np.ones((2, 4)))
    (tmp_path / "tmp").mkdir()
    line = fails("pack", "m.pt2", "--sample-input", "x.npy", environment={"TMPDIR": str(tmp_path / "tmp")})
    assert "shape [2, 4]; the model expects 'x' (FP32 [2, 3])" in line
    assert not Path("model_store").exists()
    assert not list(tmp_path.glob("tmp/envelopes*"))


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x: torch.Tensor, gain: torch.Tensor, top: int, mask: Optional[torch.Tensor] = None):
        y = self.layer(x) * gain
        return y, y.sum(2).topk(top).indices


def test_torchscript_takes_its_schema_from_forward_and_the_samples(tmp_path):
    module = Scripted()
    torch.jit.script(module).save("m.pth")
    np.savez("short.npz", np.ones((2, 4, 3)), np.ones(2), np.array(2))  # FP64, and unnamed
    np.savez("long.npz", np.ones((2, 5, 3)), np.ones(2), np.array(2))
    succeeds("pack", "m.pth", "--sample-input", "short.npz", "--sample-input", "long.npz")
    assert tensors_of(Path("model_store/m.mar")) == [
        {"x": ("FP32", [-1, -1, 3]), "gain": ("FP32", [2]), "top": ("INT64", [])},
        {"output-0": ("FP32", [-1, -1, 2]), "output-1": ("INT64", [-1, 2])},
    ]
    x, gain = torch.rand(3, 7, 3), torch.rand(2)
    found = loaded(Path("model_store/m.mar")).infer({"x": x, "gain": gain, "top": np.array(4)})
    for array, expected in zip(found.values(), module(x, gain, 4)):
        np.testing.assert_allclose(array, expected.detach(), atol=1e-6)


def test_a_trace_takes_whole_numbers_in_csv_as_its_floats(tmp_path):
    torch.jit.trace(torch.nn.Linear(3, 2), torch.ones(1, 3)).save("m.pt")
    Path("x.CSV").write_bytes(b"\xef\xbb\xbf1;2;3\r\n")
    assert "runs alone" not in succeeds("pack", "m.pt", "--sample-input", "x.CSV", "--batch-size", 2)
    assert tensors_of(Path("model_store/m.mar")) == [{"input": ("FP32", [-1, 3])}, {"output-0": ("FP32", [-1, 2])}]
    assert "envelope" not in read_archive(Path("model_store/m.mar")).config
    Path("x.json").write_text('{"features": [1, 2, 3]}')
    succeeds("pack", "m.pt", "--sample-input", "x.json", "--force")
    assert tensors_of(Path("model_store/m.mar")) == [{"features": ("FP32", [3])}, {"output-0": ("FP32", [2])}]


def test_torchscript_says_what_its_sample_lacks():
    torch.jit.script(Scripted()).save("m.pt")
    assert "with arrays named x, gain, top" in fails("pack", "m.pt")
    np.savez("x.npz", x=np.ones((1, 1, 3)), gian=np.ones(2), top=1)
    assert "but the sample has x, gian, top" in fails("pack", "m.pt", "--sample-input", "x.npz")
    np.savez("x.npz", x=np.ones((1, 1, 5)), gain=np.ones(2), top=1)
    assert "mat1 and mat2 shapes cannot be multiplied" in fails("pack", "m.pt", "--sample-input", "x.npz")


def test_torchscript_says_that_an_image_is_no_tensor():
    torch.jit.script(Centred()).save("m.pt")
    Path("cat.jpg").write_bytes(b"\xff\xd8")
    line = fails("pack", "m.pt", "--sample-input", "cat.jpg")
    assert "forward takes 'x' as a tensor" in line
    assert "--handler" in line
