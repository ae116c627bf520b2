import array
import subprocess
import sys

import numpy as np
import pytest
import torch

from envelopes import Tensor


@pytest.mark.parametrize(
    "source", [np.zeros((2, 3), "int16"), torch.zeros(2, 3, dtype=torch.int16)], ids=["numpy", "torch"]
)
def test_every_view_shares_the_sources_memory(source):
    tensor = Tensor("x", source)
    tensor.numpy()[0, 0] = 1
    tensor.torch()[0, 1] = 2
    tensor.memoryview()[0, 2] = 3
    torch.from_dlpack(tensor)[1, 0] = 4
    assert (tensor.shape, tensor.datatype, source.tolist()) == ((2, 3), "INT16", [[1, 2, 3], [4, 0, 0]])


def test_a_plain_buffer_is_read_as_the_datatype_given():
    buffer = bytearray(8)
    Tensor("x", buffer, [2, 1], "fp32").numpy()[1, 0] = 1.5
    assert np.frombuffer(buffer, "<f4").tolist() == [0, 1.5]


def test_bfloat16_crosses_between_torch_and_numpy():
    source = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    tensor = Tensor("x", source)
    assert (tensor.datatype, tensor.numpy().astype("float32").tolist()) == ("BF16", [1.5, -2])
    assert tensor.torch().data_ptr() == source.data_ptr()


@pytest.mark.parametrize(
    ("value", "datatype", "shape"),
    [
        (array.array("d", [1, 2]), "FP64", (2,)),
        ([[1], [2]], "INT64", (2, 1)),
        ([0, 2**64 - 1], "UINT64", (2,)),
        (np.arange(2, dtype=">u2"), "UINT16", (2,)),
        ("text", "BYTES", (1,)),
        (b"\0\0", "BYTES", (1,)),
        (np.array([["a", "bc"]]), "BYTES", (1, 2)),
        (torch.ones(2, requires_grad=True), "FP32", (2,)),
    ],
)
def test_what_is_not_given_is_inferred(value, datatype, shape):
    tensor = Tensor("x", value)
    assert (tensor.datatype, tensor.shape) == (datatype, shape)


@pytest.mark.parametrize(
    ("value", "datatype"), [([300], "UINT8"), ([1.5], "INT32"), ([1e39], "FP32"), (["a"], "FP32"), ([2], "BOOL")]
)
def test_a_conversion_never_changes_a_value(value, datatype):
    with pytest.raises(ValueError, match=datatype):
        Tensor("x", value, datatype=datatype)


def test_an_integer_beside_a_float_stays_exact():
    assert Tensor("x", [2**53 + 1, 1.0], datatype="INT64").numpy().tolist() == [2**53 + 1, 1]


def test_an_opaque_datatype_keeps_its_bytes_and_shape():
    tensor = Tensor("x", b"\x12\x34", [4], "INT4")
    assert (tensor.shape, tensor.datatype, bytes(tensor)) == ((4,), "INT4", b"\x12\x34")


def test_the_core_imports_neither_torch_nor_torchserve():
    program = (
        "import sys; from envelopes import Client, Schema, Tensor; Schema.from_samples([[1.0]]);"
        "import envelopes._protocols.detect; assert 'ts' not in sys.modules;"
        "from envelopes import Envelope, TensorHandler; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""
