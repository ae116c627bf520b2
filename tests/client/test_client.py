"""`Client` against a real TorchServe, with and without the gateway."""

import io

import numpy as np
import pandas
import pytest
import requests
import torch
from support.manual import blocks
from support.rig import together

from envelopes import Client, ClientError
from envelopes._tensors.datatypes import DTYPES

pytestmark = pytest.mark.server


def test_the_manuals_example(url):
    examples = blocks("docs/client.md", "python")
    assert examples
    names = {}
    for code in examples:
        exec(code.replace("http://127.0.0.1:8080", url), names)


def test_numbers_for_a_text_and_a_wrong_name_are_named_before_anything_is_sent(native):
    with pytest.raises(ValueError, match="it holds numbers, and the model takes text"):
        Client(native).infer("sizes", [1, 2])
    with pytest.raises(ClientError, match="'absent' is not found"):
        Client(native).infer("absent", [[1], [2, 3]])


def test_concurrent_callers_of_one_client_get_what_torch_returns(url, project):
    module, client = torch.export.load(project / "model.pt2").module(), Client(url)
    inputs = [{"x": torch.rand(rows, 3), "weights": torch.rand(rows, 3)} for rows in (1, 5, 2, 300)]
    for one, found in zip(inputs, together(*[lambda one=one: client.infer("m", one) for one in inputs])):
        expected = module(*one.values())
        assert list(found) == list(expected)
        for name in found:
            torch.testing.assert_close(torch.from_numpy(found[name]), expected[name], rtol=0, atol=0)
            assert found[name].flags.writeable


@pytest.mark.parametrize("binary", [None, False])
def test_every_datatype_comes_back(url, binary):
    inputs = {name: np.array([[0, 1], [1, 100]]).astype(dtype).T for name, dtype in DTYPES.items() if name != "BYTES"}
    inputs |= {"top": np.uint64([2**64 - 1]), "raw": np.array([b"\xff\0", b""], object), "none": np.zeros((0, 3))}
    found = Client(url, binary=binary).infer("echo", inputs)
    for name, array in inputs.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_values_are_sent_as_what_they_are(url):
    inputs = {
        "half": torch.tensor([1.5, float("inf")], dtype=torch.bfloat16, requires_grad=True),
        "text": "né",
        "file": bytearray(b"\0\1"),
        "floats": [[0.5]],
        "integer": 3,
    }
    found = Client(url).infer("echo", inputs)
    assert {name: (array.dtype.name, array.tolist()) for name, array in found.items()} == {
        "half": ("bfloat16", [1.5, float("inf")]),
        "text": ("object", ["né".encode()]),
        "file": ("object", [b"\0\1"]),
        "floats": ("float32", [[0.5]]),
        "integer": ("int64", [3]),
    }
    table = Client(url).infer("echo", pandas.DataFrame({"age": [3, 4], "name": ["a", "b"]}))
    assert (table["age"].tolist(), table["name"].tolist()) == ([3, 4], [b"a", b"b"])


def test_lists_take_the_models_datatypes_but_arrays_are_never_converted(url):
    client = Client(url)
    assert client.infer("m", {"x": [[1, 2, 3]], "weights": [[3, 1, 0.5]]})["best"].tolist() == [0]
    assert client.infer("translated", [4.0])["output-0"].tolist() == [8]
    with pytest.raises(ValueError, match="not a whole number"):
        client.infer("translated", [4.5])
    with pytest.raises(ClientError, match=r"400.*'x' is FP64"):
        client.infer("m", {"x": np.ones((1, 3)), "weights": np.ones((1, 3))})


def test_a_row_handler_gets_str_for_str_and_bytes_for_bytes(url):
    for value, kind in [("a", b"str"), (["a"], b"str"), (np.array(["a"]), b"str"), (b"a", b"bytes")]:
        assert Client(url).infer("rows", {"x": value})["x"].tolist() == [kind]


@pytest.mark.parametrize("version", [1, "2"])
def test_version_outputs_and_parameters(url, version):
    found = Client(url).infer(
        "echo", {"a": "x", "b": "y", "c": "z"}, version=version, outputs=["c", "a"], parameters={"k": 2}
    )
    assert list(found) == ["c", "a"]
    assert found.parameters == {"k": 2, "version": str(version)}


def test_errors_carry_the_servers_status_and_message(url):
    client = Client(url)
    with pytest.raises(ClientError) as refused:
        client.infer("echo", {"x": "a"}, parameters={"refuse": "not today"})
    assert (refused.value.status, refused.value.message) == (400, "not today")
    for call in (lambda: client.infer("absent", {"x": [1]}), lambda: client.metadata("absent")):
        with pytest.raises(ClientError, match="absent") as absent:
            call()
        assert absent.value.status == 404


def test_health(url):
    with Client(url.removeprefix("http://") + "/") as client:
        assert [client.is_live(), client.is_ready(), client.is_ready("echo", 2)] == [True] * 3
        assert [client.is_ready("absent"), client.is_ready("echo", 3)] == [False] * 2
        assert "binary_tensor_data" in client.metadata()["extensions"]


def test_a_translator_from_another_folder_came_along_in_the_archive(plain):
    headers = {"content-type": "text/x-dashes"}
    assert requests.post(f"{plain.url}/predictions/translated", "3-4", headers=headers, timeout=60).text == "6-8"


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "numpy_nullable"}, {"dtype_backend": "pyarrow"}], ids=str)
def test_a_dataframe_gets_the_answer_that_its_csv_does(native, options):
    text = "id,zip,price,count\n123456789,01234,NA,1\n,,2.5,2\n"
    headers = {"content-type": "text/csv", "accept": "application/json"}
    expected = requests.post(f"{native}/predictions/shop", text, headers=headers, timeout=60).json()
    assert expected == {"id": [123456789, None], "zip": ["01234", ""], "price": [None, 2.5], "count": [[1], [2]]}
    table = pandas.read_csv(io.StringIO(text), dtype={"zip": str}, **options)
    found = Client(native).infer("shop", table)
    assert found.pop("zip").tolist() == [b"01234", b""]
    for name, array in found.items():
        np.testing.assert_array_equal(array, np.array(expected[name], float))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"zip": [1234]}, "read it with dtype=str"),
        ({"count": [1.5]}, "not a whole number"),
        ({"count": pandas.array([None], "Int64")}, "not a whole number"),
        ({"count": [None]}, "not a whole number"),
        ({"count": [2**40]}, "overflows INT32"),
        ({"price": ["free"]}, "BYTES cannot be converted to FP32"),
        ({"price": pandas.to_datetime(["2020-01-01"])}, "BYTES cannot be converted to FP32"),
    ],
)
def test_a_column_that_would_change_is_refused(native, change, words):
    with pytest.raises(ValueError, match=words):
        Client(native).infer("shop", pandas.DataFrame({"id": [1], "zip": ["1"], "price": [1], "count": [1]} | change))


def test_a_missing_value_never_costs_an_id_its_digits(native):
    with pytest.raises(ValueError, match="has a missing value"):
        Client(native).infer("any", pandas.DataFrame({"id": pandas.array([2**60 + 1, None], "Int64")}))
